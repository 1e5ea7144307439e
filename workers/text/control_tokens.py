"""The tokens that give a chat its structure: where a text spells them, and how to keep a text from spelling them.

A control token is an added token that is special, or has the form `<|name|>`, or is markup that the chat template
writes. The flag alone would not do: DeepSeek's `<｜User｜>` and Qwen's `</tool_response>` are not special.

To *mask* a text is to replace each character that could begin a control token by a lone surrogate, which no valid text
holds. A template can then trim, join or cut the text in any way, and every control token in its output is its own.
"""  # noqa: RUF002

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, zip_longest
from typing import Any, TypeVar

from tailrace.workers.preparing import pause

T = TypeVar("T")
_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_MARKUP = re.compile(r"[<\[\]]|[^\w\s\x00-\x7f]")  # as a token's first character
_FIRST_MASK = 0xDB80
_CHARACTERS_PER_SCAN = 2**16


class ControlTokens:
    """Those of one tokenizer."""

    def __init__(self, added: Mapping[int, Any], templates: Collection[str]) -> None:
        """`added` holds the `tokenizers.AddedToken`s, by id."""
        self.ids = {token.content: token_id for token_id, token in added.items() if _is_control(token, templates)}
        self._pattern = re.compile(_any_of(self.ids))
        self._max_length = max(map(len, self.ids), default=0)
        firsts = sorted({spelling[0] for spelling in self.ids})
        self._masks = {first: chr(_FIRST_MASK + number) for number, first in enumerate(firsts)}
        self._markup_masks = [(first, mask) for first, mask in self._masks.items() if _MARKUP.match(first)]
        # Templates compare and search ordinary text, so a letter or a slash is masked only where a whole token follows.
        wordlike = [spelling for spelling in self.ids if not _MARKUP.match(spelling)]
        self._wordlike = re.compile(f"(?={_any_of(wordlike)}).", re.DOTALL) if wordlike else None

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """From the left, the longest at each place. A search holds the GIL, so each covers only a stretch."""
        start = 0
        while start < len(text):
            end = start + _CHARACTERS_PER_SCAN
            for match in self._pattern.finditer(text, start, end + self._max_length):
                if match.start() >= end:
                    break
                start = match.end()
                yield match
            start = max(start, end)
            pause()

    def are_same_in(self, text: str, other: str) -> bool:
        """Whether the two spell the same control tokens, in the same order."""
        return all(a and b and a[0] == b[0] for a, b in zip_longest(self.find(text), self.find(other)))

    def mask(self, value: T) -> T:
        """A copy of a JSON value in which all text, keys included, is masked."""
        masked: Any = value
        if isinstance(value, str):
            for first, mask in self._markup_masks:
                masked = masked.replace(first, mask)
            if self._wordlike:
                masked = self._wordlike.sub(lambda match: self._masks[match[0]], masked)
        elif isinstance(value, dict):
            pause()
            masked = {self.mask(key): self.mask(item) for key, item in value.items()}
        elif isinstance(value, list):
            pause()
            masked = list(map(self.mask, value))
        return masked  # type: ignore[no-any-return]

    def unmask(self, masked: str) -> str:
        for first, mask in self._masks.items():
            masked = masked.replace(mask, first)
        return masked

    def restore_masks(self, masked: str, unmasked: str) -> str:
        """Undoes a template's escaping of masks, as by `repr`. `unmasked` is what it wrote when it was given none."""
        for mask in self._masks.values():
            if (escaped := ascii(mask)[1:-1]) not in unmasked:
                masked = masked.replace(escaped, mask)
        return masked


def _is_control(token: Any, templates: Collection[str]) -> bool:
    spelling = token.content
    is_templates_markup = _MARKUP.match(spelling) and len(spelling) > 2 and any(spelling in each for each in templates)
    return bool(token.special or _BETWEEN_BARS.fullmatch(spelling) or is_templates_markup)


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, in the shape of a trie: `re` would try a thousand branches one by one."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if not branches:
        return "" if ordered else "(?!)"
    if not ordered[0]:
        branches.append("")  # last, so that a longer word wins
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
