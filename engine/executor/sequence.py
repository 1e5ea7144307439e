"""What a rank remembers of a running sequence, and the row that a step computes for it."""

import sys
from array import array
from dataclasses import dataclass
from typing import Protocol

from tailrace.ipc.plans import NewSequence

# In place of a token that could not be drawn after a draft. The row stops short of it, since an earlier token may end
# the choice; if none does, the next step meets the same fault and reports it.
FAILED = -1


class Follower(Protocol):
    """Keeps something for each running sequence."""

    def start(self, new: NewSequence) -> None: ...

    def end(self, sequence_id: int) -> None: ...


class Sequence:
    def __init__(self, new: NewSequence) -> None:
        self.id = new.sequence_id
        self.token_ids = list(new.token_ids)
        self.num_prompt_tokens = new.num_prompt_tokens
        self.num_cached_tokens = new.num_cached_tokens  # counting the steps in flight, but not their drafts
        self.max_length = new.num_prompt_tokens + (new.sampling.max_tokens or sys.maxsize)
        self.blocks = array("i")
        self.num_top_of_prompt = (new.sampling.prompt_logprobs or 0) if new.scores_prompt else None
        # While the host has not seen the newest token: its place among the tokens that the last step drew.
        self.unseen: int | None = None

    @property
    def num_uncached_tokens(self) -> int:
        return len(self.token_ids) + (self.unseen is not None) - self.num_cached_tokens


@dataclass(slots=True)
class Row:
    """The tokens of one sequence from `start` on, and then the drafts that may follow them."""

    sequence: Sequence
    start: int
    token_ids: list[int]  # an unseen token stands here as 0
    samples: bool  # it draws a token after its last one, and another after each draft
    drafts: list[int]

    @property
    def length(self) -> int:
        return len(self.token_ids) + len(self.drafts)

    @property
    def num_draws(self) -> int:
        return 1 + len(self.drafts) if self.samples else 0

    def accept(self, drawn: list[int]) -> list[int]:
        """The tokens that a run without drafts would have drawn: all up to the first that differs from its draft."""
        count = 0
        while count < len(self.drafts) and drawn[count] == self.drafts[count] and drawn[count + 1] != FAILED:
            count += 1
        return drawn[: count + 1]
