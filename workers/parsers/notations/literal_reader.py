"""Values in brackets and quotes, as Python, Gemma 4 or JSON has them, given out as JSON while they are read.

Each function returns False if the output ends or goes wrong inside its value, and then leaves the JSON unclosed.
"""

import codecs
import json
import re
from contextlib import suppress

from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.notations.values import ESCAPED, STRING, as_other_than_string, escape, quote
from tailrace.workers.parsers.reader import Passing, Reader, Reading
from tailrace.workers.parsers.schema import ALL_TYPES, Schema

GEMMA_QUOTE = '<|"|>'

_MAX_DEPTH = 64
_GAP = re.compile(r"[\s,]*")
_BARE_KEY = re.compile(r"[^:=,\n(){}\[\]<]*")
_BARE_VALUE = re.compile(r"[^,\n(){}\[\]<]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# The ways to open a string, by their first character. Those with an "r", and Gemma's, have no escapes.
_QUOTES = {'"': ('"""', '"'), "'": ("'''", "'"), "<": (GEMMA_QUOTE,), "r": ('r"""', "r'''", 'r"', "r'")}
_STOPS = {first: re.compile(rf"[\\{first}]") for first in "\"'<"}
_PASSING: dict[str, Passing] = {first: (ToolArguments, ESCAPED | {first}) for first in _STOPS}
_ESCAPE = re.compile(r"\\(?:x\w{2}|u\w{4}|U\w{8}|[0-7]{1,3}|N\{[\w -]{1,80}\}|[abfnrtv\\'\"\n])", re.ASCII)
_START_OF_ESCAPE = re.compile(r"\\(?:x\w?|u\w{0,3}|U\w{0,7}|[0-7]{1,2}|N(?:\{[\w -]{0,80})?)?\Z", re.ASCII)


def read_members(reader: Reader, schema: Schema, closer: str, depth: int = 0) -> Reading[bool]:
    """`key=value` or `key: value`, any number of times. `closer` is left unread."""
    reader.give(ToolArguments, "{")
    separator = ""
    while (yield from reader.skip_over(_GAP)) != closer:
        if (key := (yield from _read_key(reader))) is None:
            return False
        _give(reader, f"{separator}{key}: ")
        if not (yield from read_value(reader, schema.member(json.loads(key)), depth)):
            return False
        separator = ", "
    _give(reader, "}")
    return True


def read_value(reader: Reader, schema: Schema, depth: int = 0) -> Reading[bool]:
    first = yield from reader.skip_over()
    if first in _CLOSERS:
        if depth == _MAX_DEPTH:
            return False
        reader.at += 1
        read = read_members if first == "{" else _read_items
        is_closed = yield from read(reader, schema, _CLOSERS[first], depth + 1)
        reader.at += is_closed
        return is_closed
    if first in _QUOTES and (opening := (yield from _accept_quote(reader, first))):
        if "string" in schema.types:
            return (yield from _read_string(reader, opening))
        if (string := (yield from _hold_string(reader, opening))) is None:
            return False
        _give(reader, as_other_than_string(json.loads(string), schema.types) or string)
        return True
    word = (yield from reader.span(_BARE_VALUE)).strip()
    if not word or reader.ended:
        return False
    types = STRING | {"null"} if schema.types <= {"string", "null"} else ALL_TYPES - STRING
    _give(reader, as_other_than_string(word, types) or quote(word))
    return True


def _read_items(reader: Reader, schema: Schema, closer: str, depth: int) -> Reading[bool]:
    reader.give(ToolArguments, "[")
    separator = ""
    while (following := (yield from reader.skip_over(_GAP))) != closer:
        if not following:
            return False
        _give(reader, separator)
        if not (yield from read_value(reader, schema.item, depth)):
            return False
        separator = ", "
    _give(reader, "]")
    return True


def _read_key(reader: Reader) -> Reading[str | None]:
    """As JSON."""
    if opening := (yield from _accept_quote(reader, reader.text[reader.at : reader.at + 1])):
        key = yield from _hold_string(reader, opening)
        yield from reader.span()
    else:
        key = quote((yield from reader.span(_BARE_KEY)).strip())
    if not reader.text.startswith((":", "="), reader.at):
        return None
    reader.at += 1
    return key


def _accept_quote(reader: Reader, first: str) -> Reading[str]:
    for opening in _QUOTES.get(first, ()):
        if (yield from reader.accept(opening)):
            return opening
    return ""


def _hold_string(reader: Reader, opening: str) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from _read_string(reader, opening, pieces)) else None


def _read_string(reader: Reader, opening: str, pieces: list[str] | None = None) -> Reading[bool]:
    """Its JSON goes to `pieces`, or else out as arguments."""
    closing = opening.removeprefix("r")
    stops, passing = _STOPS[closing[0]], _PASSING[closing[0]] if pieces is None else None
    reader.held.clear()
    read, is_closed = '"', False  # what has been read since the last pause
    while True:
        text, at = reader.text, reader.at
        stop = stops.search(text, at)
        reader.at = end = stop.start() if stop else len(text)
        read += escape(text[at:end])
        if stop is None:
            reader.passing = passing
        elif stop[0] == "\\" and opening[0] in "\"'":
            if not _START_OF_ESCAPE.match(text, end):
                read += _take_escape(reader, closing)
                continue
        elif text.startswith(closing, end):
            following = text[end + 1 : end + 2]
            if closing == "'" and following.isalnum():  # an apostrophe: some templates escape nothing
                read += reader.take(end + 1)
                continue
            if closing != "'" or following or reader.ended:
                reader.at, read, is_closed = end + len(closing), read + '"', True
        elif not closing.startswith(text[end : end + len(closing)]):
            read += escape(reader.take(end + 1))
            continue
        if pieces is not None:
            pieces.append(read)
        elif read:
            reader.parts.append(ToolArguments(read))
        if is_closed or reader.ended:
            return is_closed
        read = ""
        yield


def _take_escape(reader: Reader, closing: str) -> str:
    """As JSON. A backslash that starts no escape stands for itself, as in Python."""
    if reader.text[reader.at + 1] in "nt\\":  # the usual ones, which JSON spells alike
        return reader.take(reader.at + 2)
    if found := _ESCAPE.match(reader.text, reader.at):
        with suppress(UnicodeDecodeError):
            meaning = codecs.decode(found[0], "unicode_escape")
            reader.at = found.end()
            return json.dumps(meaning)[1:-1]  # half of a surrogate pair stays an escape
    reader.at += 1
    return "" if closing == '"' and reader.text[reader.at] == "/" else "\\\\"  # JSON may escape a slash


def _give(reader: Reader, text: str) -> None:
    reader.held.clear()
    reader.give(ToolArguments, text)
