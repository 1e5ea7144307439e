"""The sampling settings that depend on earlier tokens. None costs more for each token as the output grows long."""

import copy
from array import array
from collections import defaultdict

import numpy as np

from tailrace.engine.executor.sampling.edits import Edits, LogitsProcessor
from tailrace.ipc.generation import Sampling
from tailrace.ipc.plans import NewSequence

_HUGE = 1e15  # decides any draw, and its square still fits a float32


def rules_for(new: NewSequence, eos_token_ids: list[int]) -> list[LogitsProcessor]:
    sampling = new.sampling
    rules: list[LogitsProcessor] = []
    if (
        sampling.logit_bias
        or sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
    ):
        rules.append(Penalties(sampling, new.token_ids[: new.num_prompt_tokens]))
    if sampling.min_tokens:
        endings = sampling.stop_token_ids + ([] if sampling.ignore_eos else eos_token_ids)
        rules.append(MinTokens(new.num_prompt_tokens + sampling.min_tokens, endings))
    if sampling.banned:
        rules.append(Banned(sampling.banned))
    return rules


class Penalties:
    """The logit bias, then the repetition penalty, then the presence and frequency penalties."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._factor = min(max(sampling.repetition_penalty, 1 / _HUGE), _HUGE)
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._num_tokens = len(prompt)
        self._counts: dict[int, int] = {}  # over the output
        self._places: dict[int, int] = {}  # by token: where its three terms start
        self._token_ids = array("q")
        self._terms = array("f")
        for token, bias in sampling.logit_bias.items():
            self._terms[self._place(token)] = _bounded(bias)
        if self._factor != 1:
            for token in set(prompt):
                self._terms[self._place(token) + 1] = self._factor

    def edit(self, edits: Edits, first: int, token_ids: list[int], drafts: list[int]) -> None:
        for token in token_ids[self._num_tokens :]:
            self._count(token)
        self._num_tokens = len(token_ids)
        self._adjust(edits, first)
        if drafts:
            ahead = copy.copy(self)
            ahead._counts, ahead._places = self._counts.copy(), self._places.copy()
            ahead._token_ids, ahead._terms = self._token_ids[:], self._terms[:]
            for draw, token in enumerate(drafts, first + 1):
                ahead._count(token)
                ahead._adjust(edits, draw)

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self._terms)
            self._token_ids.append(token)
            self._terms.extend((0, 1, 0))
        return self._places[token]

    def _count(self, token: int) -> None:
        count = self._counts[token] = self._counts.get(token, 0) + 1
        place = self._place(token)
        self._terms[place + 1] = self._factor
        self._terms[place + 2] = _bounded(self._presence + count * self._frequency)

    def _adjust(self, edits: Edits, draw: int) -> None:
        edits.adjust(draw, np.asarray(self._token_ids), np.asarray(self._terms).reshape(-1, 3))


class MinTokens:
    def __init__(self, first_free_position: int, endings: list[int]) -> None:
        self._first_free_position, self._endings = first_free_position, endings

    def edit(self, edits: Edits, first: int, token_ids: list[int], drafts: list[int]) -> None:
        for offset in range(min(1 + len(drafts), self._first_free_position - len(token_ids))):
            edits.forbid(first + offset, self._endings)


class Banned:
    def __init__(self, phrases: list[list[int]]) -> None:
        self._last_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *lead, last in filter(None, phrases):
            self._last_after[tuple(lead)].append(last)
        self._lengths = {len(lead) for lead in self._last_after}

    def edit(self, edits: Edits, first: int, token_ids: list[int], drafts: list[int]) -> None:
        tail = token_ids[-1 - max(self._lengths, default=0) :]
        for offset in range(1 + len(drafts)):
            before = tail + drafts[:offset]
            for length in self._lengths:
                if length <= len(before) and (lasts := self._last_after.get(tuple(before[len(before) - length :]))):
                    edits.forbid(first + offset, lasts)


def _bounded(number: float) -> float:
    return min(max(number, -_HUGE), _HUGE)
