"""One choice's parsers in a row: each reads what the one before it left as content."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.plugins.formatter import Delta, DeltaPart, ToolCallDelta
from tailrace.plugins.parser import Content, Parser, Part, Reasoning, ToolArguments, ToolCallStart
from tailrace.workers.parsers.dialect import BARE_JSON
from tailrace.workers.parsers.reader import Reader


@dataclass(frozen=True, slots=True)
class Parsing:
    """How a request's output is parsed."""

    parsers: Sequence[type[Parser]]  # reasoning first
    prompt: str
    tools: Sequence[Mapping[str, Any]] = ()
    max_calls: int | None = None  # later calls are dropped
    include_reasoning: bool = True
    new_call_id: Callable[[str, int, str], str] = BARE_JSON.new_call_id


class ParserChain:
    """Sorts the text of one choice's deltas into content, reasoning and tool calls."""

    def __init__(self, parsing: Parsing, choice_id: str) -> None:
        """Call ids are a function of `choice_id`, so that another worker can rebuild the same stream."""
        self._parsing = parsing
        self._choice_id = choice_id
        self._num_calls = 0
        self._is_dropping = False
        self._passes: Callable[[str], bool] | None = None  # whether a text can go by without any parser reading it
        self._is_reasoning = False
        self._parsers = [parser() for parser in parsing.parsers]
        for parser in self._parsers:
            parser.start(parsing.prompt, parsing.tools)

    def parse(self, delta: Delta) -> None:
        """Changes the delta in place. Its `tool_calls` get at most one piece for each call."""
        text, is_last = delta.text, delta.finish_reason is not None
        if self._passes is not None and not is_last and self._passes(text):
            if self._is_reasoning:
                delta.text, delta.reasoning = "", text if self._parsing.include_reasoning else ""
            return
        parts: list[Part] = [Content(text)]
        for parser in self._parsers:
            parts = _read_content(parser, parts, is_last)
        self._fill(delta, parts)
        self._passes = self._find_shortcut()

    def _fill(self, delta: Delta, parts: list[Part]) -> None:
        ordered: list[DeltaPart] = []
        calls: list[ToolCallDelta] = []
        text = reasoning = ""
        for part in parts:
            if type(part) is Content:
                text += part.text
                _append(ordered, part)
            elif type(part) is Reasoning:
                if self._parsing.include_reasoning:
                    reasoning += part.text
                    _append(ordered, part)
            elif (piece := self._as_call_piece(part)) is not None:
                _append(calls, piece)
                _append(ordered, piece)
        delta.text, delta.reasoning, delta.tool_calls = text, reasoning, tuple(calls)
        if len(ordered) > 1:
            delta._parts = tuple(ordered)

    def _as_call_piece(self, part: Part) -> ToolCallDelta | None:
        """None for a part of a call beyond `max_calls`."""
        if isinstance(part, ToolCallStart):
            index = self._num_calls
            self._is_dropping = index == self._parsing.max_calls
            if self._is_dropping:
                return None
            self._num_calls += 1
            digits = hashlib.blake2s(f"{self._choice_id} {index}".encode(), digest_size=12).hexdigest()
            return ToolCallDelta(index, "", self._parsing.new_call_id(digits, index, part.name), part.name)
        if not isinstance(part, ToolArguments):
            raise TypeError(f"a parser returned {part!r}, not Content, Reasoning, ToolCallStart or ToolArguments")
        if self._is_dropping:
            return None
        if not self._num_calls:
            raise TypeError("a parser returned ToolArguments before any ToolCallStart")
        return ToolCallDelta(self._num_calls - 1, part.text)

    def _find_shortcut(self) -> Callable[[str], bool] | None:
        """Most tokens are far from any tag; running the parsers on those would double a worker's cost."""
        awaited = ""
        for parser in self._parsers:
            if not isinstance(parser, Reader) or parser.passing is None:
                return None
            kind, characters = parser.passing
            awaited += characters
            self._is_reasoning = kind is Reasoning
            if self._is_reasoning:  # later parsers get none of it
                break
            if kind is not Content:
                return None
        return frozenset(awaited).isdisjoint


def parse_text(parse: Callable[[Delta], None], text: str, is_last: bool) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
    """The content, reasoning and calls that `ParserChain.parse` finds in text that came with no tokens."""
    delta = Delta(0, text, [], [], None, finish_reason="stop" if is_last else None)  # type: ignore[arg-type]
    parse(delta)
    return delta.text, delta.reasoning, delta.tool_calls


def _read_content(parser: Parser, parts: list[Part], is_last: bool) -> list[Part]:
    """The parts, with what `parser` makes of each piece of content in that piece's place."""
    read: list[Part] = []
    for part in parts:
        if type(part) is not Content:
            read.append(part)
        elif part.text != "":
            read += parser.feed(part.text)
    return [*read, *parser.finish()] if is_last else read


def _append(parts: list[Any], part: DeltaPart) -> None:
    """Joins neighbours of one kind, and leaves out empty text."""
    last = parts[-1] if parts else None
    if isinstance(part, ToolCallDelta):
        if isinstance(last, ToolCallDelta) and last.index == part.index:
            parts[-1] = ToolCallDelta(last.index, last.arguments + part.arguments, last.id, last.name)
        else:
            parts.append(part)
    elif type(last) is type(part):
        parts[-1] = type(part)(parts[-1].text + part.text)
    elif part.text:
        parts.append(part)
