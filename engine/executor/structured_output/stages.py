"""Where a constrained output stands: before its thinking, inside it, or in its answer.

A stage is a function of the output's tokens, so it can be built again after preemption or a crash. Tags are found in
the text, however the model spells them.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tailrace.engine.executor.sampling.logits_edits import LogitsEdits
from tailrace.engine.executor.structured_output.matcher import shorten
from tailrace.engine.executor.structured_output.vocabulary import Vocabulary
from tailrace.ipc.generation import Thinking


class Stage(ABC):
    """One part of an output. It restricts the next token, and says which stage that token leads to."""

    @abstractmethod
    def restrict(self, edits: LogitsEdits, draw: int) -> None: ...

    @abstractmethod
    def after(self, token: int) -> "Stage":
        """The stage that follows; this one is used up."""

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return []

    def fork(self) -> "Stage":
        return copy.copy(self)


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request asks for."""

    vocabulary: Vocabulary
    grammar: LLMatcher | None  # at its start, and never advanced
    thinking: Thinking | None

    def first_stage(self) -> Stage:
        if self.thinking is None:
            return self.answer()
        return Thought(self, self.thinking) if self.thinking.is_open else Undecided(self, self.thinking)

    def answer(self) -> Stage:
        return Free() if self.grammar is None else Answer(self.vocabulary, self.grammar.deep_copy())


class Free(Stage):
    """Any token may follow."""

    def restrict(self, edits: LogitsEdits, draw: int) -> None:
        pass

    def after(self, token: int) -> Stage:
        return self


@dataclass(slots=True)
class Failed(Stage):
    """The output cannot go on, and its request fails with `message`."""

    message: str

    def restrict(self, edits: LogitsEdits, draw: int) -> None:
        edits.errors[draw] = self.message

    def after(self, token: int) -> Stage:
        return self


@dataclass(slots=True)
class Answer(Stage):
    """The part that the grammar governs."""

    vocabulary: Vocabulary
    matcher: LLMatcher

    def mask(self) -> NDArray[np.uint8]:
        return self.vocabulary.mask_of(self.matcher.compute_bitmask())

    def restrict(self, edits: LogitsEdits, draw: int) -> None:
        mask = self.mask()
        if self.matcher.is_error():
            edits.errors[draw] = f"the grammar cannot go on: {shorten(self.matcher.get_error())}"
        else:
            edits.allow_only(draw, mask)

    def after(self, token: int) -> Stage:
        self.matcher.consume_token(token)
        return self

    def forced(self) -> list[int]:
        if self.matcher.is_stopped():
            return []
        return self.vocabulary.known(self.matcher.compute_ff_tokens())

    def fork(self) -> Stage:
        return Answer(self.vocabulary, self.matcher.deep_copy())


class Undecided(Stage):
    """The output so far may be the start of the opening tag, or of the answer."""

    def __init__(self, terms: Terms, thinking: Thinking) -> None:
        self._terms, self._thinking = terms, thinking
        self._missing = self._opening = thinking.opening.encode()
        self._answer = terms.answer()

    def restrict(self, edits: LogitsEdits, draw: int) -> None:
        if isinstance(self._answer, Answer):
            vocabulary = self._terms.vocabulary
            is_viable = not self._answer.matcher.is_error()
            mask = self._answer.mask() if is_viable else vocabulary.empty_mask()
            edits.allow_only(draw, _allow(mask, vocabulary.tokens_of(self._missing)[:1]))

    def after(self, token: int) -> Stage:
        piece = self._terms.vocabulary.bytes_of(token)
        if self._missing == self._opening:
            piece = piece.lstrip()
        if piece.startswith(self._missing):
            return Thought(self._terms, self._thinking)
        self._answer = self._answer.after(token)
        if not self._missing.startswith(piece):
            return self._answer
        self._missing = self._missing[len(piece) :]
        return self

    def fork(self) -> Stage:
        other = copy.copy(self)
        other._answer = self._answer.fork()
        return other


class Thought(Stage):
    """The reasoning, which is free until its closing tag. Once its budget is spent, that tag is forced."""

    def __init__(self, terms: Terms, thinking: Thinking) -> None:
        self._terms = terms
        self._closing = thinking.closing.encode()
        self._budget = thinking.max_tokens
        self._begun = b""  # the start of the closing tag, if the text ends with it

    def restrict(self, edits: LogitsEdits, draw: int) -> None:
        vocabulary = self._terms.vocabulary
        if forced := self.forced():
            edits.allow_only(draw, _allow(vocabulary.empty_mask(), forced[:1]))
        elif self._terms.grammar is not None:  # an answer must follow, and the grammar must see all of it
            edits.forbid(draw, vocabulary.eos_token_ids)
            if self._begun:
                edits.forbid(draw, vocabulary.overruns(self._closing[len(self._begun) :]))

    def after(self, token: int) -> Stage:
        text = self._begun + self._terms.vocabulary.bytes_of(token)
        if self._closing in text:
            return self._terms.answer()
        starts = (self._closing[:length] for length in reversed(range(len(self._closing))))
        self._begun = next(start for start in starts if text.endswith(start))
        if self._budget:
            self._budget -= 1
        return self

    def forced(self) -> list[int]:
        return self._terms.vocabulary.tokens_of(self._closing[len(self._begun) :]) if self._budget == 0 else []


def _allow(mask: NDArray[np.uint8], token_ids: list[int]) -> NDArray[np.uint8]:
    for token in token_ids:
        mask[token // 8] |= 1 << token % 8
    return mask
