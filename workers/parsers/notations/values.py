"""From a value's text to JSON, for the notations that leave its type to the tool's schema."""

import math
import re
from contextlib import suppress
from json.encoder import encode_basestring

import msgspec

from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.reader import Passing, Reader

quote = encode_basestring  # a text as a JSON string, several times faster than `json.dumps`
ESCAPED = frozenset(['"', "\\", *map(chr, range(32))])
IN_STRING: Passing = ToolArguments, ESCAPED
STRING = frozenset(["string"])

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAY_BE_SCALAR = re.compile(r"\s{0,64}+[\w.+-]{0,64}+\s{0,64}+\Z")
_FIRST_CHARACTER = re.compile(r"\s{0,64}+(.?)")
_CONTAINERS = {"{": "object", "[": "array"}


def escape(text: str) -> str:
    return quote(text)[1:-1]


def as_other_than_string(text: str, types: frozenset[str]) -> str | None:
    """The JSON of a text that spells a value of one of `types`, in JSON or Python. None if it is a string.

    A schema that allows no string is taken to allow any other value, which is then for the client to refuse.
    """
    word, may_be_string = text.strip(), "string" in types

    def allows(*kinds: str) -> bool:
        return not may_be_string or not types.isdisjoint(kinds)

    if word in ("null", "None") and allows("null"):
        return "null"
    if word.lower() in ("true", "false") and allows("boolean"):
        return word.lower()
    if _NUMBER.fullmatch(word) and allows("integer", "number"):
        return word if "number" in types else re.sub(r"\.0+$", "", word)
    with suppress(ValueError, RecursionError):
        if word[:1] in _CONTAINERS and allows(_CONTAINERS[word[0]]):
            msgspec.json.decode(word)
            return word
        if not may_be_string and math.isfinite(number := float(word)):  # such as +3, .5 or 1_000
            return repr(number if any(mark in word for mark in ".eE") else int(word))
    return None


class BareValue:
    """A value with no quotes, in pieces. It is held while its type is in doubt, and goes out as it comes after that."""

    def __init__(self, reader: Reader, types: frozenset[str], passing: Passing) -> None:
        self._reader, self._types, self._passing = reader, types, passing
        self._held: str | None = ""

    def add(self, text: str) -> Passing | None:
        if self._held is None:
            self._reader.give(ToolArguments, escape(text))
            return self._passing
        self._held += text
        if self._is_in_doubt(self._held):
            return None
        self._reader.give(ToolArguments, quote(self._held)[:-1])
        self._held = None
        return self._passing

    def close(self) -> None:
        held = self._held
        self._reader.give(
            ToolArguments, '"' if held is None else as_other_than_string(held, self._types) or quote(held)
        )

    def _is_in_doubt(self, text: str) -> bool:
        if self._types == STRING:
            return False
        first = _FIRST_CHARACTER.match(text)
        return bool((first and _CONTAINERS.get(first[1]) in self._types) or _MAY_BE_SCALAR.match(text))
