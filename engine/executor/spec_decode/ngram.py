"""Drafts by look-up: find the longest earlier run of tokens that the sequence now ends with, and copy what followed.

A guess is scored against the token that really came, whether or not it was offered. So a sequence learns at no cost
how far to trust a match of each length, and one that never quotes itself drafts nothing.
"""

from itertools import cycle, islice

from tailrace.engine.executor.sequence import Row
from tailrace.engine.executor.spec_decode.drafter import HitRate, StepCost, best_length
from tailrace.ipc.plans import NewSequence

_BELIEFS = (0.2, 0.35, 0.55, 0.7, 0.85)  # that a match goes on, if it is 1, 2-3, 4-7, 8-15 or more tokens long
_LONGEST = 2 ** (len(_BELIEFS) - 1)


class Lookup:
    """One sequence's best match."""

    def __init__(self, token_ids: list[int]) -> None:
        self._text = "".join(map(chr, token_ids))  # a character for each token, for the sake of `str.rfind`
        self._rates = [HitRate(belief) for belief in _BELIEFS]
        self._source = self._length = 0  # the `_length` tokens before `_source` are also the last ones
        self._search()

    def follow(self, token_ids: list[int]) -> None:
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
        # A match that runs into the end of the text is a loop.
        return list(map(ord, islice(cycle(self._text[self._source : self._source + count]), count)))

    def _rate(self, length: int) -> HitRate:
        return self._rates[min(length, _LONGEST).bit_length() - 1]

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._length = 0
        while self._length < _LONGEST and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length


class NgramDrafter:
    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._lookups: dict[int, Lookup] = {}

    def start(self, new: NewSequence) -> None:
        self._lookups[new.sequence_id] = Lookup(new.token_ids)

    def end(self, sequence_id: int) -> None:
        self._lookups.pop(sequence_id, None)

    def draft(self, rows: list[Row], limits: list[int]) -> list[list[int]]:
        row_seconds = self._cost.per_row(len(rows))
        drafts = []
        for row, limit in zip(rows, limits, strict=True):
            lookup = self._lookups[row.sequence.id]
            lookup.follow(row.sequence.token_ids)
            drafts.append(lookup.guess(limit, row_seconds, self._cost.per_token))
        return drafts
