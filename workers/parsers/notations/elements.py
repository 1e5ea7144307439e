"""MiniMax-M3's arguments: an element for each, named by its key, with elements inside it for objects and arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tailrace.ipc.structural_tags import ConstString, Format, Sequence
from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.markup import SPACE, Markup, Markups
from tailrace.workers.parsers.notations.notation import Notation
from tailrace.workers.parsers.notations.rules import Rules, as_json, listed_values, one_of
from tailrace.workers.parsers.notations.tagged import bare, with_key
from tailrace.workers.parsers.notations.values import ESCAPED, BareValue, quote
from tailrace.workers.parsers.reader import Reader, Reading
from tailrace.workers.parsers.schema import Json, Schema

_ITEM = "item"
_MAX_DEPTH = 64
_WHEN_EMPTY = {"string": '""', "array": "[]", "object": "{}"}  # by the first type that the schema allows; else null


@dataclass(frozen=True)
class Elements(Notation):
    marker: str  # it stands before every tag, so that a value needs no escapes

    @property
    def beginnings(self) -> tuple[str, ...]:
        return (self.marker,)

    @cached_property
    def _next_tag(self) -> Markups:
        return Markups(Markup(f"{self.marker}</$key>", lead=SPACE), Markup(f"{self.marker}<$key>", lead=SPACE))

    @cached_property
    def _closing(self) -> Markups:
        return Markups(Markup(f"{self.marker}</$key>"))

    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        return self._read_children(reader, schema, False, 0)

    def _read_children(self, reader: Reader, schema: Schema, is_array: bool, depth: int) -> Reading[bool]:
        """Up to their parent's closing tag."""
        reader.give(ToolArguments, "[" if is_array else "{")
        separator = ""
        while (found := (yield from reader.match(self._next_tag))) and found[0]:
            reader.drop(found[1])
            key = found[1]["key"]
            reader.give(ToolArguments, separator if is_array else f"{separator}{quote(key)}: ")
            if not (yield from self._read_value(reader, schema.item if is_array else schema.member(key), depth)):
                return False
            separator = ", "
        if found:
            reader.give(ToolArguments, "]" if is_array else "}")
        return found is not None

    def _read_value(self, reader: Reader, schema: Schema, depth: int) -> Reading[bool]:
        found = yield from reader.match(self._next_tag)
        if reader.ended:
            return False
        if found and found[0]:
            is_array = "array" in schema.types and ("object" not in schema.types or found[1]["key"] == _ITEM)
            is_closed = depth < _MAX_DEPTH and (yield from self._read_children(reader, schema, is_array, depth + 1))
            return is_closed and (yield from reader.skip(self._next_tag))
        if found and not found[1][0][0].isspace():
            empty = next((text for kind, text in _WHEN_EMPTY.items() if kind in schema.types), "null")
            reader.give(ToolArguments, empty)
        else:
            value = BareValue(reader, schema.types, (ToolArguments, ESCAPED | self._closing.first_characters))
            if (found := (yield from reader.find(self._closing, value.add))) is None:
                return False
            value.close()
        reader.drop(found[1])
        return True

    def write(self, arguments: Json) -> str:
        return "".join(self._element(key, value) for key, value in arguments.items())

    def _element(self, key: str, value: Any) -> str:
        return f"{self.marker}<{key}>{self._value(value)}{self.marker}</{key}>"

    def _value(self, value: Any) -> str:
        if isinstance(value, list):
            return "".join(self._element(_ITEM, each) for each in value)
        return self.write(value) if isinstance(value, dict) else bare(value)

    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format:
        def member(key: str | None, schema: Schema) -> Format:
            opening, closing = with_key(f"{self.marker}<$key>", key), with_key("</$key>", key)
            return Sequence([opening, rules.value(schema, up_to_closing), closing])

        def up_to_closing(branch: Json, schema: Schema) -> Format:
            return Sequence([content(branch, schema), ConstString(self.marker)])

        def content(branch: Json, schema: Schema) -> Format:
            if values := listed_values(branch):
                return one_of(map(self._value, values))
            match branch["type"]:
                case "string":
                    return rules.text(branch)
                case "object":
                    return rules.members(branch, schema, member, "")
                case "array":
                    return rules.items(branch, schema, lambda item: member(_ITEM, item), "")
            return as_json(branch, schema)

        return rules.arguments(schema, member)
