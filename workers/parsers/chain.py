"""One choice's parsers in a row: each reads what the one before it left as content."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.plugins.formatter import ToolCallDelta
from tailrace.plugins.parser import Content, Parser, Part, Reasoning, ToolArguments, ToolCallStart
from tailrace.workers.parsers.reader import Reader


@dataclass(frozen=True, slots=True)
class Parsing:
    """How a request's output is parsed."""

    parsers: Sequence[type[Parser]]  # reasoning first
    prompt: str
    tools: Sequence[Mapping[str, Any]] = ()
    max_calls: int | None = None  # later calls are dropped

    @property
    def markers(self) -> list[str]:
        return [marker for parser in self.parsers for marker in parser.markers]


class ParserChain:
    def __init__(self, parsing: Parsing, choice_id: str) -> None:
        """Call ids are a function of `choice_id`, so that another worker can rebuild the same stream."""
        self.num_calls = 0
        self._choice_id = choice_id
        self._max_calls = parsing.max_calls
        self._is_dropping = False
        self._passes: Callable[[str], bool] | None = None  # whether a text can go by without any parser reading it
        self._is_reasoning = False
        self._parsers = [parser() for parser in parsing.parsers]
        for parser in self._parsers:
            parser.start(parsing.prompt, parsing.tools)

    def feed(self, text: str, is_last: bool = False) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        """The content, the reasoning, and at most one delta for each call."""
        if self._passes is not None and not is_last and self._passes(text):
            return ("", text, ()) if self._is_reasoning else (text, "", ())
        reasoning = ""
        calls: list[ToolCallDelta] = []
        for parser in self._parsers:
            parts = parser.feed(text) if text else []
            if is_last:
                parts = [*parts, *parser.finish()]
            text = ""
            for part in parts:
                if type(part) is Content:
                    text += part.text
                elif type(part) is Reasoning:
                    reasoning += part.text
                else:
                    self._add_to_calls(calls, part)
        self._passes = self._find_shortcut()
        return text, reasoning, tuple(calls)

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
        return frozenset(awaited).isdisjoint

    def _add_to_calls(self, calls: list[ToolCallDelta], part: Part) -> None:
        if isinstance(part, ToolCallStart):
            self._is_dropping = self.num_calls == self._max_calls
            if not self._is_dropping:
                digest = hashlib.blake2s(f"{self._choice_id} {self.num_calls}".encode(), digest_size=12).hexdigest()
                calls.append(ToolCallDelta(self.num_calls, "", f"call_{digest}", part.name))
                self.num_calls += 1
        elif not isinstance(part, ToolArguments):
            raise TypeError(f"a parser returned {part!r}, not Content, Reasoning, ToolCallStart or ToolArguments")
        elif not self.num_calls:
            raise TypeError("a parser returned ToolArguments before any ToolCallStart")
        elif not self._is_dropping:
            call = calls.pop() if calls else ToolCallDelta(self.num_calls - 1)
            calls.append(ToolCallDelta(call.index, call.arguments + part.text, call.id, call.name))
