"""What a drafter is, and how many of its guesses are worth checking."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from tailrace.engine.executor.input_batch import Rows, SequenceListener


class Drafter(SequenceListener, Protocol):
    """Proposes the tokens that speculative decoding verifies."""

    def draft(self, rows: Rows, limits: dict[int, int]) -> dict[int, list[int]]:
        """For any of the rows in `limits`, up to so many tokens that may follow its last. It is shown every step."""

    def follow(self, rows: Rows) -> None:
        """It is shown the same rows again, once they have every drafter's drafts."""
        return


@dataclass(frozen=True, slots=True)
class StepCost:
    """A forward pass's seconds: a fixed part, spent on reading the weights, and a part for each token."""

    fixed: float
    per_token: float

    def per_row(self, num_rows: int) -> float:
        return self.fixed / num_rows + self.per_token


def best_length(chances: Iterable[float], row_seconds: float, draft_seconds: float) -> int:
    """How many drafts give a row the most tokens a second. Each chance is a draft's, once all before it are accepted.

    The more rows share a step, the less each costs, and so the surer a draft has to be.
    """
    length, reached, tokens, seconds = 0, 1.0, 1.0, row_seconds
    for chance in chances:
        reached *= chance
        if reached * seconds <= tokens * draft_seconds:
            break
        length, tokens, seconds = length + 1, tokens + reached, seconds + draft_seconds
    return length


class AcceptanceRate:
    """The recent share of right guesses, starting from a prior that counts as a few observations."""

    __slots__ = ("_weight", "value")
    _MEMORY = 24

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, 4

    def observe(self, hit: float) -> None:
        self._weight = min(self._weight + 1, self._MEMORY)
        self.value += (hit - self.value) / self._weight
