"""What every notation does, and the plainest of them: JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from tailrace.ipc.structural_tags import Format, JsonSchema
from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.notations.rules import Rules, closed
from tailrace.workers.parsers.notations.values import IN_STRING, escape
from tailrace.workers.parsers.reader import Passing, Reader, Reading
from tailrace.workers.parsers.schema import Json, Schema

# The next thing that matters. "<" is never JSON outside a string: it is the tag after an unclosed bracket.
_IN_STRING = re.compile(r'\\[^\x00-\x1f]|["\\\x00-\x1f]')
_IN_BRACKETS = re.compile(r'["{}\[\]<]')
_OUTSIDE = re.compile(r'["{}\[\]<,\s]')
_BETWEEN_STRINGS: Passing = ToolArguments, frozenset('"{}[]<')


class Notation(ABC):
    """How a dialect writes a call's arguments. It reads them into JSON, writes them, and gives their grammar."""

    @property
    @abstractmethod
    def beginnings(self) -> tuple[str, ...]:
        """Spellings, one of which follows a call's name. The call opens only once that is seen."""

    @abstractmethod
    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        """Give the arguments out as JSON, up to one of the `endings`. False if that JSON is left unclosed."""

    @abstractmethod
    def write(self, arguments: Json) -> str:
        """As a chat template would."""

    @abstractmethod
    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format: ...


class JsonNotation(Notation):
    """It goes out as it was written, valid or not. Only a raw control character in a string is escaped."""

    beginnings = ("{",)

    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        yield from reader.skip_over()
        return (yield from read_json(reader))

    def write(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format:
        return JsonSchema({"type": "object"} | closed(schema.node))


JSON = JsonNotation()


def read_json(reader: Reader, sink: Callable[[str], None] | None = None) -> Reading[bool]:
    """Give one value to `sink`, or out as arguments, going by quotes and brackets alone. False if it is unclosed."""
    depth, in_string = 0, False
    while True:
        text, is_closed = reader.text, None
        escaped = ""  # the text before `start`
        start = at = reader.at
        while is_closed is None:
            found = (_IN_STRING if in_string else _IN_BRACKETS if depth else _OUTSIDE).search(text, at)
            if found is None:
                at = len(text)
                break
            mark, at = found[0], found.end()
            if mark == '"':
                in_string = not in_string
            elif in_string and mark < " ":
                escaped += text[start : at - 1] + escape(mark)
                start = at
            elif in_string:
                if mark == "\\" and at == len(text) and not reader.ended:
                    at -= 1  # what it escapes is still to come
                    break
            elif mark == "<" or (not depth and mark not in "{["):
                at, is_closed = at - 1, not depth
                break
            else:
                depth += 1 if mark in "{[" else -1
            if not depth and not in_string:
                is_closed = True
        piece, reader.at = escaped + text[start:at], at
        if sink is not None:
            sink(piece)
        elif piece:
            reader.parts.append(ToolArguments(piece))
        if is_closed is not None or reader.ended:
            return bool(is_closed)
        if sink is None and at == len(text):
            reader.passing = IN_STRING if in_string else _BETWEEN_STRINGS
        yield
