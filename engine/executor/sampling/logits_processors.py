"""The sampling settings that rule tokens out. None costs more for each token as the output grows long."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from tailrace.engine.executor.sampling.logits_edits import LogitsEdits
from tailrace.ipc.plans import NewSequence


class LogitsProcessor(Protocol):
    """Restricts one sequence's next token. It is a function of the tokens, and may keep state only to be quick."""

    def edit(self, edits: LogitsEdits, first: int, token_ids: Sequence[int], drafts: list[int]) -> None:
        """Edit draw `first`, which follows `token_ids`, and the draw after each draft. `token_ids` only ever grows."""


def processors_for(new: NewSequence, eos_token_ids: list[int]) -> list[LogitsProcessor]:
    sampling = new.sampling
    processors: list[LogitsProcessor] = []
    if sampling.min_tokens:
        endings = sampling.stop_token_ids + ([] if sampling.ignore_eos else eos_token_ids)
        processors.append(MinTokens(new.num_prompt_tokens + sampling.min_tokens, endings))
    if sampling.banned:
        processors.append(BadWords(sampling.banned))
    return processors


class MinTokens:
    """Forbids the tokens that would end a sequence, until it is long enough."""

    def __init__(self, first_free_position: int, endings: list[int]) -> None:
        self._first_free_position, self._endings = first_free_position, endings

    def edit(self, edits: LogitsEdits, first: int, token_ids: Sequence[int], drafts: list[int]) -> None:
        for offset in range(min(1 + len(drafts), self._first_free_position - len(token_ids))):
            edits.forbid(first + offset, self._endings)


class BadWords:
    """Forbids the last token of each phrase right after its other tokens."""

    def __init__(self, phrases: list[list[int]]) -> None:
        self._last_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *lead, last in filter(None, phrases):
            self._last_after[tuple(lead)].append(last)
        self._lengths = {len(lead) for lead in self._last_after}

    def edit(self, edits: LogitsEdits, first: int, token_ids: Sequence[int], drafts: list[int]) -> None:
        tail = list(token_ids[-1 - max(self._lengths, default=0) :])
        for offset in range(1 + len(drafts)):
            before = tail + drafts[:offset]
            for length in self._lengths:
                if length <= len(before) and (lasts := self._last_after.get(tuple(before[len(before) - length :]))):
                    edits.forbid(first + offset, lasts)
