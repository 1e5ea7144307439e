"""Arguments as tags around bare text, in which only the tool's schema tells `2` from `"2"`."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from string import Template
from typing import Any

from tailrace.ipc.structural_tags import AnyText, ConstString, Format, Sequence
from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.markup import FIELDS, SPACE, Markup, Markups
from tailrace.workers.parsers.notations.literal_reader import read_value
from tailrace.workers.parsers.notations.notation import Notation
from tailrace.workers.parsers.notations.rules import ANY_KEY, Rules, any_of, as_json, listed_values, one_of
from tailrace.workers.parsers.notations.values import ESCAPED, STRING, BareValue, quote
from tailrace.workers.parsers.reader import Reader, Reading
from tailrace.workers.parsers.schema import Json, Schema

_ATTRIBUTE = re.compile(r' \w+="\$is_string"')


@dataclass(frozen=True)
class Tagged(Notation):
    """A value that is not a string is JSON. A line break that the spelling has beside `$value` is not part of it."""

    spelling: str  # of one argument, with `$key`, `$value` and perhaps `$is_string`

    @property
    def opening(self) -> str:
        return self.spelling.partition("$value")[0]

    @property
    def closing(self) -> str:
        return self.spelling.partition("$value")[2]

    @property
    def beginnings(self) -> tuple[str, ...]:
        return (self.spelling[0],)  # the call's closing tag starts alike

    def read(self, reader: Reader, schema: Schema, endings: tuple[str, ...]) -> Reading[bool]:
        reader.give(ToolArguments, "{")
        markups, seen = _markups(self, endings), set[str]()
        while found := (yield from reader.match(markups.openings)):
            reader.drop(fields := found[1])
            key = fields["key"].strip()
            reader.give(ToolArguments, f"{', ' if seen else ''}{quote(key)}: ")
            seen.add(key)
            if self.opening.endswith("\n"):
                yield from reader.accept("\n")
            value = schema.member(key)
            types = _narrowed(value.types, fields.groupdict().get("is_string"))
            if not (yield from _read_value(reader, value, types, markups, schema, seen)):
                return False
        # Anything but the call's end may be an argument gone wrong, and without that the call must not look whole.
        is_whole = (yield from reader.match(markups.call_end)) is not None or (
            reader.ended and _ends_within(reader, markups.call_end)
        )
        is_whole = is_whole and not reader.is_cut
        reader.give(ToolArguments, "}" if is_whole else "")
        return is_whole

    def write(self, arguments: Json) -> str:
        return "".join(
            Template(self.spelling).substitute(key=key, value=bare(value), is_string=bare(isinstance(value, str)))
            for key, value in arguments.items()
        )

    def grammar(self, schema: Schema, rules: Rules, endings: tuple[str, ...]) -> Format:
        def member(key: str | None, value: Schema) -> Format:
            return any_of([self._argument(key, branch, value, rules, "".join(endings)) for branch in value.branches])

        return rules.arguments(schema, member)

    def _argument(self, key: str | None, branch: Json, schema: Schema, rules: Rules, ending: str) -> Format:
        closing, value = self.closing, self._value(branch, schema, rules)
        if isinstance(value, AnyText):
            value.excludes = [closing.strip(), ending.strip()]  # the reader would end the value at either
            closing = closing if value.patterns else closing.lstrip()  # any text may end with the line break, or not
        opening = with_key(self.opening.replace("$is_string", bare(branch["type"] == "string")), key)
        tag = closing.rstrip()
        return Sequence([opening, value, *(ConstString(each) for each in (tag, closing.removeprefix(tag)) if each)])

    def _value(self, branch: Json, schema: Schema, rules: Rules) -> Format:
        if values := listed_values(branch):  # some templates write True and None
            return one_of(spell(each) for each in values for spell in (bare, partial(bare, scalar=str)))
        return rules.text(branch) if branch["type"] == "string" else as_json(branch, schema)


def bare(value: Any, scalar: Callable[[Any], str] = json.dumps) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return value if isinstance(value, str) else scalar(value)


def with_key(spelling: str, key: str | None) -> Format:
    """None is any key."""
    if key is not None and (key != key.strip() or not re.fullmatch(FIELDS["key"], key)):
        raise ValueError(f"this model's tool calls cannot have an argument named {key[:100]!r}")
    before, _, after = spelling.partition("$key")
    if key is not None:
        return ConstString(before + key + after)
    return Sequence([ConstString(before), ANY_KEY, ConstString(after)])


class _Markups:
    """A value may itself hold the closing tag, so that counts only before another argument or the call's end.

    Models also forget the tag. Then the call's end, or a new line with one of the tool's arguments, ends the value.
    """

    def __init__(self, tagged: Tagged, endings: tuple[str, ...]) -> None:
        openings = dict.fromkeys([tagged.opening, _ATTRIBUTE.sub("", tagged.opening)])
        lead = "\n?" if tagged.closing.startswith("\n") else ""
        closings = [Markup(tagged.closing, then, lead) for then in (*openings, *endings)]
        self.openings = Markups(*(Markup(opening, lead=SPACE) for opening in openings))
        self.closing = Markups(Markup(tagged.closing, lead=lead))
        self.ends = Markups(*closings, Markup("", "".join(endings), lead), Markup("", tagged.opening, "\n"))
        self.bare_end = len(closings)  # among `ends`: the call's end with no closing tag. The next argument follows it.
        self.call_end = Markups(*(Markup(ending, lead=SPACE) for ending in endings))
        self.tags = re.compile(
            f"({re.escape(tagged.closing.strip())})|{re.escape(tagged.opening.partition('$key')[0].strip())}"
        )
        self.passing = ToolArguments, ESCAPED | self.ends.first_characters


_markups = cache(_Markups)


def _narrowed(types: frozenset[str], is_string: str | None) -> frozenset[str]:
    """DeepSeek's models say whether a value is a string. The schema overrules them."""
    if is_string == "true" and "string" in types:
        return STRING
    return (types - STRING or STRING | {"null"}) if is_string == "false" else types


def _read_value(
    reader: Reader, schema: Schema, types: frozenset[str], markups: _Markups, arguments: Schema, seen: set[str]
) -> Reading[bool]:
    value: BareValue | None = BareValue(reader, types, markups.passing)
    if "string" not in types and (yield from reader.match(_CONTAINER)):
        if not (yield from read_value(reader, schema)) and reader.ended:
            return False
        reader.release(ToolArguments)
        value = None  # whatever else comes goes out as it is, so that a broken value does not pass for a whole one
    sink = value.add if value else partial(reader.give, ToolArguments)
    while (found := (yield from reader.find(markups.ends, sink))) and found[0] >= markups.bare_end:
        if found[0] == markups.bare_end:
            if not (yield from _is_closed_later(reader, markups)):
                found = yield from reader.match(markups.ends)  # afresh, since the text has moved meanwhile
                break
        else:
            following = markups.openings.options[0].fields.match(reader.text, reader.at)
            if following and following["key"] in arguments.keys and following["key"] not in seen:
                break
        sink(reader.take(reader.at + 1))
    if found := found or (yield from reader.match(markups.closing)):
        reader.drop(found[1])
        if value:
            value.close()
    return found is not None


def _is_closed_later(reader: Reader, markups: _Markups) -> Reading[bool]:
    """Whether a call's end that no closing tag precedes is text of the value, as in a program that reads calls."""
    while not (tag := markups.tags.search(reader.text, reader.at)) and not reader.ended:
        yield
    return bool(tag[1]) if tag else reader.is_cut


def _ends_within(reader: Reader, markups: Markups) -> bool:
    return not reader.text[reader.at :].strip() or markups.whole_or_start.match(reader.text, reader.at) is not None


_CONTAINER = Markups(Markup("{", lead=SPACE), Markup("[", lead=SPACE))
