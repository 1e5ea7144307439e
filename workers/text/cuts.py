"""Where a text can be cut so that its parts, tokenized apart, give the ids of the whole.

`tokenizers` first takes the added tokens out of a text, then splits what lies between them into words, and then
tokenizes each word alone. So a text falls into *pieces* ahead of its control tokens, and a piece into *slices* between
its words, except where one of the rules below finds that the two sides could act on each other.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from tailrace.workers.preparing import pause
from tailrace.workers.text.control_tokens import ControlTokens

MIN_PIECE_CHARACTERS = 64  # a shorter one, such as a turn's header, stays with the next
SLICE_CHARACTERS = 8192  # a few milliseconds of work
_MIN_WINDOW_CHARACTERS = 128
_END_OF_WORD = re.compile(r"[^\W_]\W")
_WORD_OR_SPACE = re.compile(r"[\w\s]")


class Cuts:
    """Those of one tokenizer."""

    def __init__(self, backend: Any, controls: ControlTokens) -> None:
        self._backend = backend
        self._controls = controls
        self._added = list(backend.get_added_tokens_decoder().values())
        self._window = max([_MIN_WINDOW_CHARACTERS, *(2 * len(token.content) for token in self._added)])
        normalizer = backend.normalizer and json.loads(backend.normalizer.__getstate__())
        self._normalizes = normalizer not in (None, {"type": "Sequence", "normalizers": []})
        self._straddlers = cache(self._find_straddlers)

    def pieces(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._controls.find(text):
            at = match.start()
            if at - start >= MIN_PIECE_CHARACTERS and not text.endswith(self._straddlers(match[0]), 0, at):
                yield text[start:at]
                start = at
        yield text[start:]

    def slices(self, piece: str) -> Iterator[str]:
        """A slice is longer than `SLICE_CHARACTERS` by as much as it takes to find a cut, which may be all the rest."""
        start = 0
        for earliest in range(SLICE_CHARACTERS, len(piece), SLICE_CHARACTERS):
            match = _END_OF_WORD.search(piece, earliest, earliest + SLICE_CHARACTERS)
            if match and self._parts_words(piece, at := match.start() + 1):
                yield piece[start:at]
                start = at
            pause()
        yield piece[start:]

    def _find_straddlers(self, spelling: str) -> tuple[str, ...]:
        """The endings of a text that forbid a cut between it and this control token. The empty one forbids all."""
        if not self._starts_afresh(spelling):
            return ("",)
        return tuple(
            other[:length]
            for other in (token.content for token in self._added)
            if spelling[0] in other[1:]
            for length in range(1, len(other))
            if other.startswith(spelling, length) or spelling.startswith(other[length:])
        )

    def _starts_afresh(self, spelling: str) -> bool:
        """Whether an added token is sure to be read where this is spelt, with no regard to the text before it."""
        if _WORD_OR_SPACE.match(spelling):  # a token before it may strip spaces, or be read only as a whole word
            return False
        rivals = [it for it in self._added if it.content.startswith(spelling) or spelling.startswith(it.content)]
        skips_special = self._backend.encode_special_tokens
        if any(it.lstrip or it.single_word or (it.special and skips_special) for it in rivals):
            return False
        if not any(it.normalized for it in rivals if it.content == spelling):
            return True
        # It is looked for only after the normalizer has run, and in what the other added tokens have left.
        return not (self._normalizes or any(it.content[0] in spelling[1:] for it in self._added if not it.normalized))

    def _parts_words(self, piece: str, at: int) -> bool:
        """Asks the tokenizer itself: some add a space to a text's start, and some take a whole text for one word."""
        left, right = piece[max(0, at - self._window) : at], piece[at : at + self._window]
        before, after, both = (
            self._backend.encode(text, add_special_tokens=False) for text in (left, right, left + right)
        )
        words = both.word_ids[max(0, len(before) - 1) : len(before) + 1]
        return before.ids + after.ids == both.ids and len(set(words)) == 2 and bool(before.ids)
