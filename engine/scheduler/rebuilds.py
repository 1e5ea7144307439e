"""Which weights the ranks hold and whether they sleep, and the changes to that which wait their turn."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tailrace.engine.scheduler.ranks import Ranks
from tailrace.ipc.plans import NewWeights, Rebuild

_RANKS_DIED = "the model's processes died meanwhile, perhaps for want of memory; new ones start as they were before"


@dataclass(frozen=True, slots=True)
class Change:
    """What is None stays as it is when the change has its turn."""

    on_done: Callable[[str | None], object]  # is given the error
    weights: NewWeights | None = None
    sleep_level: int | None = None


class Rebuilds:
    """Gives the ranks one change at a time. No step may be planned while it `is_busy`, or while the ranks sleep."""

    def __init__(self, ranks: Ranks) -> None:
        self.sleep_level = 0
        self._weights: NewWeights | None = None
        self._ranks = ranks
        self._changes: deque[Change] = deque()
        self._command_id: int | None = None  # of the first change, once the ranks have it
        self._has_begun = False

    @property
    def is_busy(self) -> bool:
        return bool(self._changes)

    @property
    def will_sleep(self) -> bool:
        """Once every change has had its turn."""
        levels = [change.sleep_level for change in self._changes if change.sleep_level is not None]
        return [self.sleep_level, *levels][-1] > 0

    def add(self, change: Change) -> None:
        self._changes.append(change)

    def send_next(self) -> None:
        """Only while the ranks run no sequence."""
        if self._changes and self._command_id is None:
            change, self._has_begun = self._changes[0], True
            level = self.sleep_level if change.sleep_level is None else change.sleep_level
            self._command_id = self._ranks.commands.issue(Rebuild(change.weights or self._weights, level), self._finish)

    def forget_ranks(self) -> None:
        """A change that takes memory is not tried again if the ranks died of it, or it would kill their replacements
        too. A sleep is: it only frees memory, and a new scheduler would be given it in any case.
        """
        if self._command_id is not None:
            self._ranks.commands.retire(self._command_id)
            self._command_id, change = None, self._changes[0]
            if change.weights or (change.sleep_level == 0 and self.sleep_level):
                self._changes.popleft().on_done(_RANKS_DIED)
        if self._has_begun and _RESTATE not in self._changes:
            self._changes.appendleft(_RESTATE)

    def _finish(self, error: str | None) -> None:
        assert self._command_id is not None
        change = self._changes.popleft()
        if error is None:
            self._ranks.commands.retire(self._command_id)
            self._weights = change.weights or self._weights
            self.sleep_level = self.sleep_level if change.sleep_level is None else change.sleep_level
        self._command_id = None
        if change.weights:  # the ranks then keep the copy that is in use, and delete the other
            self._changes.appendleft(_RESTATE)
        change.on_done(error)


def _must_succeed(error: str | None) -> None:
    if error:
        raise ValueError(f"the ranks cannot hold the weights that the engine is serving: {error}")


_RESTATE = Change(_must_succeed)
