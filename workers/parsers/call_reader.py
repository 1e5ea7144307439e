"""The one reader of tool calls: content, with calls wherever one of a dialect's syntaxes starts.

A call opens once its name is known and its arguments have begun. Until then, whatever proves malformed is content.
Whitespace that only separates calls is dropped, and so is a call that `max_tokens` cuts before it opens.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tailrace.plugins.parser import Content, ToolCallStart
from tailrace.workers.parsers.json_calls import JsonCallReader
from tailrace.workers.parsers.markup import Markups, tags_in
from tailrace.workers.parsers.reader import Reading
from tailrace.workers.parsers.schema import Schema
from tailrace.workers.parsers.syntax import Syntax

_GAP = re.compile(r"[\s,;]*")


class _Starts(Markups):
    """Every way in which the first call of a block starts. Models also leave out the block's own opening."""

    def __init__(self, syntaxes: tuple[Syntax, ...]) -> None:
        ways = [(syntax, syntax.opening) for syntax in syntaxes]
        ways += [(syntax, "") for syntax in syntaxes if syntax.opening and syntax.head[0] not in "${"]
        found = [(syntax, before, markup) for syntax, before in ways for markup in syntax.starts(before)]
        super().__init__(*(markup for _, _, markup in found))
        # For each option: its syntax, and whether a tag announces the call.
        self.syntaxes = [(syntax, bool(tags_in(before or syntax.head))) for syntax, before, _ in found]


_starts = cache(_Starts)


class CallReader(JsonCallReader):
    """Reads the calls of a dialect that `Syntax` can spell. Each syntax's `Notation` reads the arguments."""

    kind = "tool"

    def __init__(self, syntaxes: tuple[Syntax, ...], markers: tuple[str, ...]) -> None:
        super().__init__()
        self._starts, self._markers = _starts(syntaxes), markers
        self._tools: dict[str, Mapping[str, Any]] = {}

    def start(self, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        self._tools = {tool["function"]["name"]: tool for tool in tools}

    def read(self) -> Reading[None]:
        has_called = False
        yield from self.span()
        while found := (yield from self.pass_until(self._starts, Content)):
            syntax, is_announced = self._starts.syntaxes[found[0]]
            called = yield from self._read_block(syntax, is_announced, found[1])
            if self.is_cut and (called or is_announced):
                return
            has_called |= called
            if not called:
                self.release()
            elif not (yield from self._hold_gap()):
                return
        is_in_call = has_called or any(marker in self.text[self.at :] for marker in self._markers)
        if not (self.is_cut and is_in_call):
            yield from self.pass_the_rest()

    def _hold_gap(self) -> Reading[bool]:
        """What may separate a call from the next. False if the output ends with it."""
        if not _GAP.fullmatch("".join(self.held)):
            self.release()
        yield from self.span(_GAP)
        return bool((yield from self.peek()))

    def _read_block(self, syntax: Syntax, is_announced: bool, start: re.Match[str]) -> Reading[bool]:
        """True if a call opened."""
        self.hold(start)
        if syntax.is_object:
            if not (yield from self.read_objects(None if is_announced else self._tools)):
                return False
        elif is_announced or start["name"] in self._tools:
            yield from self._read_calls(syntax, start["name"])
        else:
            return False
        if not self.is_cut and (yield from self._hold_gap()):
            yield from self.skip(syntax.block_end)
        return True

    def _read_calls(self, syntax: Syntax, name: str) -> Reading[None]:
        while True:
            self.held.clear()
            self.parts.append(ToolCallStart(name))
            schema = Schema.of_tool(self._tools[name]) if name in self._tools else Schema({}, {})
            if not (yield from syntax.notation.read(self, schema, syntax.endings)) and self.ended:
                self.drop_the_rest()
            yield from self.skip(syntax.call_end)
            if not (yield from self._hold_gap()) or not (found := (yield from self.match(syntax.next_call))):
                return
            self.hold(found[1])
            name = found[1]["name"]
