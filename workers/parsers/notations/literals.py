"""Arguments as `key=value` or `key:value`, where a value shows its own type: Python's and Gemma 4's."""

import json
import re
from functools import partial
from typing import Any

from tailrace.ipc.structural_tags import ConstString, Format, Or, Regex, Sequence, Tag
from tailrace.workers.parsers.markup import FIELDS
from tailrace.workers.parsers.notations.literal_reader import GEMMA_QUOTE, read_members
from tailrace.workers.parsers.notations.notation import Notation
from tailrace.workers.parsers.notations.rules import ANY_KEY, Rules, as_json, listed_values, one_of
from tailrace.workers.parsers.reader import Reader, Reading
from tailrace.workers.parsers.schema import Json, Schema

_IN_SINGLE_QUOTES = Regex(r"'([^'\\\n]|\\[nrt'\"\\])*'")
_PLAIN_KEY = re.compile(r"[\w$@.-]+")


class PythonNotation(Notation):
    """`days=2, port='Brest'`. Lists and dicts are forced as JSON, which is how LFM2's template writes them."""

    beginnings = ("$word =", ")")

    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        return read_members(reader, schema, ")")

    def write(self, arguments: Json) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items())

    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format:
        def member(key: str | None, value: Schema) -> Format:
            if key is not None and not re.fullmatch(FIELDS["word"], key):
                raise ValueError(f"this model's tool calls cannot have an argument named {key[:100]!r}")
            spelled = ANY_KEY if key is None else ConstString(key if _PLAIN_KEY.fullmatch(key) else repr(key))
            return Sequence([spelled, ConstString("="), rules.value(value, self._branch)])

        return rules.arguments(schema, member, ", ")

    def _branch(self, branch: Json, schema: Schema) -> Format:
        if values := listed_values(branch):
            return one_of(spell(value) for value in values for spell in (repr, partial(json.dumps, ensure_ascii=False)))
        is_any_string = branch["type"] == "string" and not branch.keys() & {
            "pattern",
            "format",
            "minLength",
            "maxLength",
        }
        return Or([_IN_SINGLE_QUOTES, as_json(branch, schema)]) if is_any_string else as_json(branch, schema)


class GemmaNotation(Notation):
    """`days:2,port:<|"|>Brest<|"|>`. Its template sorts the keys, in a tool's schema as in a call."""

    beginnings = ("",)

    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        return read_members(reader, schema, "}")

    def write(self, arguments: Json) -> str:
        return ",".join(f"{self._key(key)}:{self._value(arguments[key])}" for key in sorted(arguments, key=str.lower))

    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format:
        def value(schema: Schema) -> Format:
            return rules.value(schema, of_branch)

        def member(key: str | None, schema: Schema) -> Format:
            return Sequence([ANY_KEY if key is None else ConstString(self._key(key)), ConstString(":"), value(schema)])

        def of_branch(branch: Json, schema: Schema) -> Format:
            if values := listed_values(branch):
                return one_of(map(self._value, values))
            match branch["type"]:
                case "string":
                    return Tag(GEMMA_QUOTE, rules.text(branch), GEMMA_QUOTE)
                case "object":
                    return Tag("{", rules.members(branch, schema, member, ",", is_sorted=True), "}")
                case "array":
                    return Tag("[", rules.items(branch, schema, value, ","), "]")
            return as_json(branch, schema)

        return rules.arguments(schema, member, ",", is_sorted=True)

    def _key(self, key: str) -> str:
        return key if _PLAIN_KEY.fullmatch(key) else self._value(key)

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)


PYTHON, GEMMA = PythonNotation(), GemmaNotation()
