"""Values in brackets and quotes, as Python, Gemma 4 or JSON has them, given out as JSON while they are read.

Each function returns False if the output ends or goes wrong inside its value, and then leaves the JSON unclosed.
"""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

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
    while (yield from _next_after_gap(reader)) != closer:
        if (key := (yield from _read_key(reader))) is None:
            return False
        _give(reader, f"{separator}{key}: ")
        if not (yield from read_value(reader, schema.member(json.loads(key)), depth)):
            return False
        separator = ", "
    _give(reader, "}")
    return True


def read_value(reader: Reader, schema: Schema, depth: int = 0) -> Reading[bool]:
    yield from reader.span()
    first = reader.text[reader.at : reader.at + 1]
    if first in _CLOSERS:
        if depth == _MAX_DEPTH:
            return False
        reader.at += 1
        read = read_members if first == "{" else _read_items
        is_closed = yield from read(reader, schema, _CLOSERS[first], depth + 1)
        reader.at += is_closed
        return is_closed
    if opening := (yield from _accept_quote(reader, first)):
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
    while (following := (yield from _next_after_gap(reader))) != closer:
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
    return "".join(pieces) if (yield from _read_string(reader, opening, pieces.append)) else None


def _read_string(reader: Reader, opening: str, sink: Callable[[str], None] | None = None) -> Reading[bool]:
    closing = opening.removeprefix("r")
    stops, passing = _STOPS[closing[0]], None if sink else _PASSING[closing[0]]
    add = sink or partial(reader.give, ToolArguments)
    add('"')
    while True:
        reader.held.clear()
        stop = stops.search(reader.text, reader.at)
        add(escape(reader.take(stop.start() if stop else len(reader.text))))
        if stop is None:
            if reader.ended:
                return False
            reader.passing = passing
            yield
        elif stop[0] == "\\" and opening[0] in "\"'":
            add((yield from _read_escape(reader, closing)))
        elif not (yield from reader.accept(closing)):
            if reader.ended:
                return False
            add(escape(reader.take(reader.at + 1)))
        elif closing == "'" and (yield from reader.peek()).isalnum():
            add("'")  # an apostrophe: some templates escape nothing, and so teach the model not to
        else:
            reader.held.clear()
            add('"')
            return True


def _read_escape(reader: Reader, closing: str) -> Reading[str]:
    """As JSON. A backslash that starts no escape stands for itself, as in Python."""
    while _START_OF_ESCAPE.match(reader.text, reader.at):
        if reader.ended:
            reader.drop_the_rest()
            return ""
        yield
    if found := _ESCAPE.match(reader.text, reader.at):
        with suppress(UnicodeDecodeError):
            meaning = codecs.decode(found[0], "unicode_escape")
            reader.at = found.end()
            return json.dumps(meaning)[1:-1]  # half of a surrogate pair stays an escape
    reader.at += 1
    return "" if closing == '"' and reader.text[reader.at] == "/" else "\\\\"  # JSON may escape a slash


def _next_after_gap(reader: Reader) -> Reading[str]:
    yield from reader.span(_GAP)
    return reader.text[reader.at : reader.at + 1]


def _give(reader: Reader, text: str) -> None:
    reader.held.clear()
    reader.give(ToolArguments, text)
