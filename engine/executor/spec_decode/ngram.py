"""Drafts by look-up: find the longest earlier run of tokens that the sequence now ends with, and copy what followed.

A guess is scored against the token that really came, whether or not it was offered. So a sequence learns at no cost
how far to trust a match of each length, and one that never quotes itself drafts nothing.
"""

from collections.abc import Sequence
from itertools import cycle, islice

from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.spec_decode.drafter import AcceptanceRate, Drafter, StepCost, best_length
from tailrace.ipc.plans import NewSequence

_PRIORS = (0.2, 0.35, 0.55, 0.7, 0.85)  # that a match goes on, if it is 1, 2-3, 4-7, 8-15 or more tokens long
_LONGEST = 2 ** (len(_PRIORS) - 1)


class Lookup:
    """One sequence's best match."""

    def __init__(self, token_ids: list[int]) -> None:
        self._text = "".join(map(chr, token_ids))  # a character for each token, for the sake of `str.rfind`
        self._rates = [AcceptanceRate(prior) for prior in _PRIORS]
        self._source = self._length = 0  # the `_length` tokens before `_source` are also the last ones
        self._search()

    def follow(self, token_ids: Sequence[int]) -> None:
        for token in map(chr, token_ids[len(self._text) :]):
            is_hit = self._length > 0 and self._text[self._source] == token
            if self._length:
                self._rate(self._length).observe(is_hit)
            self._text += token
            if is_hit:
                self._source, self._length = self._source + 1, self._length + 1
            else:
                self._search()

    def guess(self, limit: int, row_seconds: float, draft_seconds: float) -> list[int]:
        if not self._length:
            return []
        chances = (self._rate(self._length + ahead).value for ahead in range(limit))
        count = best_length(chances, row_seconds, draft_seconds)
        # A match that runs into the end of the text means that the text repeats, so the guess repeats too.
        return list(map(ord, islice(cycle(self._text[self._source : self._source + count]), count)))

    def _rate(self, length: int) -> AcceptanceRate:
        return self._rates[min(length, _LONGEST).bit_length() - 1]

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._length = 0
        while self._length < _LONGEST and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length


class NgramDrafter(Drafter):
    """Prompt lookup decoding: a `Lookup` for each running sequence."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._lookups: dict[int, Lookup] = {}  # by slot

    def start(self, slot: int, new: NewSequence) -> None:
        self._lookups[slot] = Lookup(new.token_ids.tolist())

    def end(self, slot: int) -> None:
        del self._lookups[slot]

    def draft(self, rows: Rows, limits: dict[int, int]) -> dict[int, list[int]]:
        row_seconds, slots, drafts = self._cost.per_row(len(rows.slots)), rows.slots.tolist(), {}
        for row, limit in limits.items():
            lookup = self._lookups[slots[row]]
            lookup.follow(rows.batch.tokens_of(slots[row]))
            drafts[row] = lookup.guess(limit, row_seconds, self._cost.per_token)
        return drafts
