"""From a structural tag to llguidance's Lark.

llguidance's lexer takes the longest lexeme and never goes back. So a string becomes one lexeme for each character, lest
it swallow the start of a shorter alternative, and free text becomes one lexeme together with the string that ends it.
A special token never matches text, so each one in a string is named by its id.
"""

import json
from typing import Any

import msgspec
from llguidance import regex_to_lark

from tailrace.engine.executor.structured_output.trial_compile import try_out
from tailrace.engine.executor.structured_output.vocabulary import Vocabulary
from tailrace.ipc import structural_tags as formats
from tailrace.ipc.structural_tags import AnyText, ConstString, Format, Or, Sequence, StructuralTag, Tag, TriggeredTags

_ANY_TEXT = "/(?s:.*)/"
_NOTHING = '""'
_MAX_NESTED_GRAMMARS = 4  # each is tried in a process of its own


def tags_as_lark(text: str, vocabulary: Vocabulary, json_layout: Any) -> str:
    spec = msgspec.json.decode(text, type=StructuralTag)
    tags = [Tag(each.begin, formats.JsonSchema(each.schema or {}), each.end) for each in spec.structures]
    writer = _LarkWriter(vocabulary, json_layout, len(spec.definitions))
    lines = [f"start: {writer.write(spec.format or TriggeredTags(spec.triggers, tags))}"]
    lines += [f"defined_{index}: {writer.write(each)}" for index, each in enumerate(spec.definitions)]
    return "\n".join(["%llguidance {}", *lines, *writer.lines])


class _LarkWriter:
    """Each method returns an expression that can stand in a sequence. Equal rules are written once."""

    def __init__(self, vocabulary: Vocabulary, json_layout: Any, num_definitions: int) -> None:
        self.lines: list[str] = []
        self._vocabulary, self._json_layout, self._num_definitions = vocabulary, json_layout, num_definitions
        self._names: dict[tuple[str, str], str] = {}
        self._num_nested = 0

    def write(self, node: Format, end: str = "") -> str:
        """The node, and then the string `end`."""
        match node:
            case AnyText():
                return self._text(node, end)
            case Sequence(elements):
                return self._sequence([*elements, ConstString(end)])
            case Or(elements):
                return self._any([self.write(each, end) for each in elements], "an `or` has no elements")
            case formats.Optional(content):
                return self._any([self.write(content, end), self._string(end)])
            case Tag(begin, content, ends):
                closed = [
                    Sequence([content, ConstString(each)]) for each in ([ends] if isinstance(ends, str) else ends)
                ]
                return self._sequence([ConstString(begin), Or(list(closed)), ConstString(end)])
            case TriggeredTags():
                return self._triggered(node, end)
        return f"{self._delimited(node)} {self._string(end)}" if end else self._delimited(node)

    def _delimited(self, node: Format) -> str:
        """One whose end does not depend on what follows it."""
        match node:
            case ConstString(value):
                return self._string(value)
            case formats.Token(token):
                return f"<[{self._vocabulary.id_of(token)}]>"
            case formats.JsonSchema(schema):
                keywords = schema if isinstance(schema, dict) else {"allOf": [schema]}
                return self._rule(f"%json {json.dumps({'x-guidance': self._json_layout} | keywords)}")
            case formats.Regex(pattern):
                return _regex(pattern)
            case formats.NestedGrammar(grammar):
                return self._nested(grammar)
            case formats.Plus(content):
                return f"({self.write(content)})+"
            case formats.Star(content):
                return f"({self.write(content)})*"
            case formats.Repeat(content, least, most):
                return f"({self.write(content)}){{{least},{'' if most < 0 else most}}}" if most else _NOTHING
            case formats.TagsWithSeparator(tags, separator, at_least_one, stop_after_first):
                one = self._any([self.write(tag) for tag in tags], "it has no tags")
                listed = one if stop_after_first else f"{one} ({self._string(separator)} {one})*"
                return listed if at_least_one else f"({listed})?"
            case formats.Ref(index) if index < self._num_definitions:
                return f"defined_{index}"
        raise ValueError("a `ref` has no definition")

    def _sequence(self, elements: list[Format]) -> str:
        written, index = [], 0
        while index < len(elements):
            node, index = elements[index], index + 1
            following = elements[index] if index < len(elements) else None
            takes_it = isinstance(following, ConstString) and not isinstance(node, ConstString)
            written.append(self.write(node, following.value if takes_it and isinstance(following, ConstString) else ""))
            index += takes_it
        return " ".join(each for each in written if each != _NOTHING) or _NOTHING

    def _triggered(self, node: TriggeredTags, end: str) -> str:
        rests: dict[str, list[Format]] = {}  # of the tags, by the trigger that starts them
        for tag in node.tags:
            trigger = next((trigger for trigger in node.triggers if trigger and tag.begin.startswith(trigger)), None)
            if trigger is None:
                raise ValueError(f"no trigger starts {tag.begin!r}")
            rests.setdefault(trigger, []).append(Tag(tag.begin.removeprefix(trigger), tag.content, tag.end))
        text = AnyText([*rests, *node.excludes])
        tags = {trigger: self.write(Or(rest)) for trigger, rest in rests.items()}
        at_once = self._any([f"{self._string(trigger)} {tag}" for trigger, tag in tags.items()], "it has no tags")
        after_text = self._any([f"{self._text(text, trigger)} {tag}" for trigger, tag in tags.items()])
        if not node.stop_after_first:
            return f"{at_once if node.at_least_one else ''} {after_text}* {self._text(text, end)}"
        if node.at_least_one:
            return f"{at_once} {self._string(end)}"
        return self._any([f"{after_text} {self._string(end)}", self._text(text, end)])

    def _text(self, node: AnyText, end: str) -> str:
        pieces = self._vocabulary.split(end)
        spelled = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
        assert isinstance(spelled, str)
        # A lazy lexeme stops at the first `end` by itself. Before a special token, `end` must not be spelt out in text.
        is_lazy = bool(spelled) and not pieces
        excluded = [each for each in dict.fromkeys([*node.excludes, end]) if each and not (is_lazy and each == end)]
        conditions = [_ANY_TEXT if node.max_chars is None else f"/(?s:.{{0,{node.max_chars}}})/"]
        conditions += map(_regex, node.patterns)
        conditions += [f"~({_ANY_TEXT} {_literal(each)} {_ANY_TEXT})" for each in excluded]
        lexeme = self._rule(f"({' & '.join(conditions)}) {_literal(spelled) if spelled else ''}", "TEXT")
        return self._rule(lexeme, attributes="[lazy]") if is_lazy else f"{lexeme} {self._pieces(pieces)}"

    def _string(self, text: str) -> str:
        return self._pieces(self._vocabulary.split(text))

    def _pieces(self, pieces: list[str | int]) -> str:
        spelled = (f"<[{each}]>" if isinstance(each, int) else " ".join(map(_literal, each)) for each in pieces)
        return self._rule(" ".join(spelled)) if pieces else _NOTHING

    def _nested(self, grammar: str) -> str:
        self._num_nested += 1
        if self._num_nested > _MAX_NESTED_GRAMMARS:
            raise ValueError(f"it holds over {_MAX_NESTED_GRAMMARS} grammars")
        lark, _ = try_out("grammar", grammar)  # it may be GBNF
        return self._rule(f"%lark {{\n{lark}\n}}")

    def _any(self, alternatives: list[str], if_none: str = "") -> str:
        if not alternatives:
            raise ValueError(if_none)
        return self._rule(" | ".join(dict.fromkeys(alternatives)))

    def _rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = f"{prefix}_{len(self.lines)}"
            self.lines.append(f"{name}{attributes}: {body}")
        return self._names[body, attributes]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/"
