"""From a tool's schema to the grammar of its arguments, for what the notations other than JSON have in common.

Numbers, and values that a notation writes as JSON, are left to llguidance. A grammar may allow less than its schema.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tailrace.ipc.structural_tags import (
    AnyText,
    ConstString,
    Format,
    JsonSchema,
    Optional,
    Or,
    Ref,
    Regex,
    Repeat,
    Sequence,
)
from tailrace.workers.parsers.schema import Json, Schema, as_dict, as_list

Member = Callable[[str | None, Schema], Format]  # None is any key

ANY_KEY = Regex("[A-Za-z_][A-Za-z0-9_]{0,63}")

_MAX_RULES = 10_000
_NOTHING = ConstString("")
# Each can admit a property that `properties` does not list.
_OPENERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "$ref"}
_OPENERS |= {"allOf", "anyOf", "oneOf", "if", "dependentRequired", "dependentSchemas"}
_UNENFORCED = {"not", "if", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames", "contains"}
_UNENFORCED |= {"minProperties", "maxProperties", "uniqueItems"}
_FEW_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
}
_FORMATS_IN_JSON_ALONE = ("duration", "hostname", "ipv4", "ipv6")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_ESCAPES_AND_CLASSES = re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]")


class Rules:
    """The definitions that one grammar's formats refer to, and the keywords that they leave unenforced."""

    def __init__(self) -> None:
        self.definitions: list[Format] = []
        self.unenforced: set[str] = set()
        self._values: dict[tuple[int, bytes], Ref] = {}

    def define(self, content: Format) -> Ref:
        if len(self.definitions) == _MAX_RULES:
            raise ValueError(f"the tools' schemas are too complex to force a call: they need over {_MAX_RULES:,} rules")
        self.definitions.append(content)
        return Ref(len(self.definitions) - 1)

    def value(self, schema: Schema, of_branch: Callable[[Json, Schema], Format]) -> Ref:
        """Any of the schema's branches. Each schema is built once, so one that contains itself ends."""
        key = id(schema.root), msgspec.json.encode(schema.node)
        if key not in self._values:
            self._values[key] = ref = self.define(_NOTHING)
            self.definitions[ref.index] = any_of([of_branch(branch, schema) for branch in schema.branches])
        return self._values[key]

    def arguments(self, schema: Schema, member: Member, separator: str = "", is_sorted: bool = False) -> Format:
        objects = [branch for branch in schema.branches if branch["type"] == "object"] or [{}]
        return any_of([self.members(branch, schema, member, separator, is_sorted) for branch in objects])

    def members(self, branch: Json, schema: Schema, member: Member, separator: str, is_sorted: bool = False) -> Format:
        """An object's listed members, in order. Only an object that lists none may have others."""
        self._note_unenforced(branch)
        required, others = set(map(str, as_list(branch.get("required")))), branch.get("additionalProperties")
        listed = as_dict(branch.get("properties"))
        listed = listed | {key: others for key in sorted(required) if key not in listed}
        if not listed and (others or (others is None and "properties" not in branch)):
            return self.separated(member(None, schema.child(others)), separator)
        keys = sorted(listed, key=str.lower) if is_sorted else list(listed)
        members = {key: self.define(member(key, schema.child(listed[key]))) for key in keys}
        if not separator:
            return Sequence([this if key in required else Optional(this) for key, this in members.items()])
        first: Format = _NOTHING  # the members from here on, where none has come before
        later: Format = _NOTHING  # and where one has
        for key, this in reversed(members.items()):
            from_this, after_one = Sequence([this, later]), Sequence([ConstString(separator), this])
            first = from_this if key in required else self.define(Or([from_this, first]))
            later = self.define(Sequence([after_one if key in required else Optional(after_one), later]))
        return first

    def items(self, branch: Json, schema: Schema, item: Callable[[Schema], Format], separator: str) -> Format:
        self._note_unenforced(branch)
        if by_position := as_list(branch.get("prefixItems")) or as_list(branch.get("items")):
            pairs = ((ConstString(separator), item(schema.child(each))) for each in by_position)
            return Sequence([part for pair in pairs for part in pair][1:])
        least, most = _count(branch, "minItems") or 0, _count(branch, "maxItems")
        return self.separated(item(schema.child(branch.get("items"))), separator, least, most)

    def separated(self, content: Format, separator: str, least: int = 0, most: int | None = None) -> Format:
        if most == 0:
            return _NOTHING
        one = self.define(content)
        more = Repeat(Sequence([ConstString(separator), one]), max(least - 1, 0), -1 if most is None else most - 1)
        return Sequence([one, more]) if least else Optional(Sequence([one, more]))

    def text(self, branch: Json) -> AnyText:
        """A string that is written with no escapes."""
        self._note_unenforced(branch)
        patterns = []
        least, most = _count(branch, "minLength") or 0, _count(branch, "maxLength")
        if least or most is not None:
            patterns.append(f"(?s:.{{{least},{'' if most is None else most}}})")
        if (name := str(branch.get("format"))) in _FORMATS:
            patterns.append(_FORMATS[name])
        elif name in _FORMATS_IN_JSON_ALONE:
            self.unenforced.add("format")
        if isinstance(pattern := branch.get("pattern"), str):
            if (whole := _for_whole_text(pattern)) is None:
                self.unenforced.add("pattern")
            else:
                patterns.append(whole)
        return AnyText(patterns=patterns)

    def _note_unenforced(self, branch: Json) -> None:
        self.unenforced.update(keyword for keyword in branch.keys() & _UNENFORCED if branch[keyword])


def any_of(alternatives: list[Format]) -> Format:
    return alternatives[0] if len(alternatives) == 1 else Or(alternatives)


def one_of(spellings: Iterable[str]) -> Format:
    return any_of([ConstString(each) for each in dict.fromkeys(spellings)])


def listed_values(branch: Json) -> list[Any]:
    """All that a branch allows, if they are few; else none."""
    return as_list(branch.get("enum")) or _FEW_VALUES.get(branch["type"], [])


def as_json(branch: Json, schema: Schema) -> JsonSchema:
    return JsonSchema(schema.standalone(closed(branch)))


def closed(schema: Any) -> Any:
    """A function takes only the arguments that it lists. Few schemas say so, and a model would go on making more up."""
    if not isinstance(schema, dict) or schema.keys() & _OPENERS:
        return schema
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(str(n) not in listed for n in required):
        return schema
    return schema | {"properties": {name: closed(each) for name, each in listed.items()}, "additionalProperties": False}


def _count(branch: Json, keyword: str) -> int | None:
    count = branch.get(keyword)
    return int(count) if isinstance(count, int | float) and count >= 0 else None


def _for_whole_text(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in the text. None if it needs more than llguidance's expressions have."""
    is_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern[pattern.startswith("^") : len(pattern) - is_at_end]
    if _LOOKS_AROUND.search(inner) or {"^", "$"} & set(_ESCAPES_AND_CLASSES.sub("", inner)):
        return None
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}({inner}){'' if is_at_end else '(?s:.*)'}"
