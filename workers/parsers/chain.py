"""One choice's parsers in a row: each reads what the one before it left as content."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.plugins.formatter import Delta, DeltaPart, FinishReason, ToolCallDelta
from tailrace.plugins.parser import Content, Parser, Part, Reasoning, ToolArguments, ToolCallStart
from tailrace.workers.parsers.dialect import plain_call_id
from tailrace.workers.parsers.reader import ALL_IS_CONTENT, Passing, Reader


@dataclass(frozen=True, slots=True)
class Parsing:
    """How a request's output is parsed."""

    parsers: Sequence[Callable[[], Parser]] = ()  # reasoning first
    prompt: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    max_calls: int | None = None  # later calls are dropped
    include_reasoning: bool = True
    new_call_id: Callable[[str, int, str], str] = plain_call_id
    num_earlier_calls: int = 0  # in the conversation


class ParserChain:
    """Sorts the text of one choice's deltas into content, reasoning and tool calls."""

    def __init__(self, parsing: Parsing, choice_id: str) -> None:
        """Call ids are a function of `choice_id`, so that another worker can rebuild the same stream."""
        self._parsing = parsing
        self._choice_id = choice_id
        self._num_calls = 0
        self._is_dropping = False
        self._parsers = [parser() for parser in parsing.parsers]
        for parser in self._parsers:
            parser.start(parsing.prompt, parsing.tools)
        self._passing: Passing | None = None  # which text can be sorted without feeding it to a parser
        self._only: Reader | None = None  # set once one reader of ours is all that is left

    def parse(self, delta: Delta) -> None:
        """Changes the delta in place. Its `tool_calls` get at most one piece for each call.

        Most tokens are far from any tag, and pass with no parser reading them: that would double a worker's cost.
        """
        text, passing = delta.text, self._passing
        if delta.finish_reason is not None:
            return self._parse_in_full(delta)
        if passing is not None and passing[1].isdisjoint(text):
            if passing[0] is Reasoning:
                delta.text, delta.reasoning = "", text if self._parsing.include_reasoning else ""
                return None
            if passing[0] is Content:
                return None
        elif self._only is None:
            return self._parse_in_full(delta)
        else:
            parts, text = self._only.feed(text), ""
            self._passing = self._only.passing
            for part in parts:
                if type(part) is not ToolArguments:
                    return self._fill(delta, parts)
                text += part.text
        delta.text = ""  # it was all arguments, or is held
        if text and not self._is_dropping:
            delta.tool_calls = (ToolCallDelta(self._num_calls - 1, text),)
        return None

    def _parse_in_full(self, delta: Delta) -> None:
        parsers = self._parsers
        parts: list[Part] = [Content(delta.text)]
        for parser in parsers:
            parts = _read_content(parser, parts, delta.finish_reason)
        self._fill(delta, parts)
        if len(parsers) > 1 and isinstance(parsers[0], Reader) and parsers[0].passing is ALL_IS_CONTENT:
            del parsers[0]  # the reasoning is over
        first = parsers[0]
        if isinstance(first, Reader):
            self._only = first if len(parsers) == 1 else None
            is_for_the_next = self._only is None and first.passing is not None and first.passing[0] is Content
            self._passing = None if is_for_the_next else first.passing

    def _fill(self, delta: Delta, parts: list[Part]) -> None:
        if not parts:
            delta.text = ""
            return
        ordered: list[DeltaPart] = []
        calls: list[ToolCallDelta] = []
        text = reasoning = ""
        for part in parts:
            if type(part) is Content:
                text += part.text
                append_part(ordered, part)
            elif type(part) is Reasoning:
                if self._parsing.include_reasoning:
                    reasoning += part.text
                    append_part(ordered, part)
            elif (piece := self._as_call_piece(part)) is not None:
                append_part(calls, piece)
                append_part(ordered, piece)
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
            call_id = self._parsing.new_call_id(digits, self._parsing.num_earlier_calls + index, part.name)
            return ToolCallDelta(index, "", call_id, part.name)
        if not isinstance(part, ToolArguments):
            raise TypeError(f"a parser returned {part!r}, not Content, Reasoning, ToolCallStart or ToolArguments")
        if self._is_dropping:
            return None
        if not self._num_calls:
            raise TypeError("a parser returned ToolArguments before any ToolCallStart")
        return ToolCallDelta(self._num_calls - 1, part.text)


def parse_text(
    parse: Callable[[Delta], None], text: str, is_last: bool, last_reason: FinishReason = "stop"
) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
    """The content, reasoning and calls that `ParserChain.parse` finds in text that came with no tokens."""
    delta = Delta(0, text, [], [], None, finish_reason=last_reason if is_last else None)  # type: ignore[arg-type]
    parse(delta)
    return delta.text, delta.reasoning, delta.tool_calls


def _read_content(parser: Parser, parts: list[Part], finish_reason: str | None) -> list[Part]:
    """The parts, with what `parser` makes of each piece of content in that piece's place."""
    read: list[Part] = []
    for part in parts:
        if type(part) is not Content:
            read.append(part)
        elif part.text != "":
            read += parser.feed(part.text)
    if finish_reason is not None:
        read += parser.finish(finish_reason == "length") if isinstance(parser, Reader) else parser.finish()
    return read


def append_part(parts: list[Any], part: DeltaPart) -> None:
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
