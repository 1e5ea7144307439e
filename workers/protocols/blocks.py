"""The base of formats whose response is a list of blocks, each of which opens, grows and closes before the next.

The blocks depend on the choice's parts joined, never on how the parts fell into deltas. Only the pieces in which a
block's text arrives do.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, Protocol

from tailrace.plugins.formatter import Delta, Formatter, ToolCallDelta, Usage
from tailrace.plugins.parser import Reasoning

Kind = Literal["reasoning", "text", "call"]


class ArgumentFilter(Protocol):
    """Rewrites one call's arguments as they arrive. What it returns, joined, does not depend on the pieces."""

    def feed(self, text: str) -> str: ...

    def finish(self, is_cut: bool) -> str: ...


@dataclass(slots=True)
class Block:
    """A run of reasoning or text, or one tool call."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # it was open when the token limit ended the output

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockFormatter(Formatter):
    """Gathers one choice into `blocks`. If the request streams, it also writes a subclass's events for each."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last_delta: Delta | None = None  # the one with the finish reason
        self._open: Block | None = None
        self._filter: ArgumentFilter | None = None
        # Clients show a blank block as an empty message, so white space waits here for text of its kind to follow.
        self._blank: Block | None = None
        self._token_texts: list[str] = []

    def block_start(self, block: Block) -> bytes:
        raise NotImplementedError

    def block_delta(self, text: str) -> bytes:
        """The event that adds to the block that was started last. It runs for each token."""
        raise NotImplementedError

    def block_stop(self, block: Block) -> bytes:
        raise NotImplementedError

    def ending(self, usage: Usage) -> bytes:
        """The last events of a stream, or else the whole response."""
        raise NotImplementedError

    def argument_filter(self, call: Block) -> ArgumentFilter | None:
        return None

    def start(self) -> bytes | None:
        self.content_type = "text/event-stream" if self.request.stream else "application/json"
        return None

    def format(self, delta: Delta) -> bytes | None:
        self._token_texts += delta._texts
        if delta.finish_reason is not None:
            self.last_delta = delta
        # Nearly every delta has one part. Building `delta.parts` for those would cost as much as all the rest.
        calls, block = delta.tool_calls, self._open
        if not calls and not (delta.text and delta.reasoning):
            kind: Kind = "text" if delta.text else "reasoning"
            if not (text := delta.text or delta.reasoning):
                return None
            if block is None or block.kind != kind:
                return self._add_text(kind, text)
            self._blank = None
            block.pieces.append(text)
            return self.block_delta(text) if self.request.stream else None
        if len(calls) == 1 and not (delta.text or delta.reasoning):
            return self._add_call(calls[0])
        events = b""
        for part in delta.parts:
            if type(part) is ToolCallDelta:
                events += self._add_call(part)
            else:
                events += self._add_text("reasoning" if type(part) is Reasoning else "text", part.text)  # type: ignore[union-attr]
        return events

    def finish(self, usage: Usage) -> bytes:
        blank, events = self._blank, b""
        if blank is not None and not self.blocks:  # the model wrote nothing else
            events = self._begin(blank.kind) + self._write(blank.text)
        if self._open is not None:
            self._open.is_cut = self.is_cut
        return events + self._close() + self.ending(usage)

    @property
    def is_cut(self) -> bool:
        return self.last_delta is not None and self.last_delta.finish_reason == "length"

    def count_reasoning_tokens(self) -> int:
        """The tokens that wrote the text of the reasoning blocks, which is found again in the unparsed output."""
        thoughts = [block.text for block in self.blocks if block.kind == "reasoning"]
        if not thoughts:
            return 0
        output, ends = "".join(self._token_texts), list(accumulate(map(len, self._token_texts)))
        count = position = 0
        for thought in thoughts:
            start = max(position, output.find(thought, position))  # a user's parser may have reworded it
            position = min(start + len(thought), len(output))
            count += bisect_left(ends, position) + 1 - bisect_right(ends, start)
        return min(count, len(ends))

    def _add_text(self, kind: Kind, text: str) -> bytes:
        if self._open is not None and self._open.kind == kind:
            self._blank = None
            return self._write(text)
        if self._blank is None or self._blank.kind != kind:
            self._blank = Block(len(self.blocks), kind)
        self._blank.pieces.append(text)
        if text.isspace():
            return b""
        text = self._blank.text
        return self._begin(kind) + self._write(text)

    def _add_call(self, piece: ToolCallDelta) -> bytes:
        events = b"" if piece.name is None else self._begin("call", piece.id or "", piece.name)
        if self._open is None or self._open.kind != "call":
            raise TypeError("a parser returned ToolArguments after other text had ended their call")
        self._blank = None
        return events + self._write(self._filter.feed(piece.arguments) if self._filter else piece.arguments)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> bytes:
        events = self._close()
        self._open = block = Block(len(self.blocks), kind, call_id, name)
        self._blank, self._filter = None, self.argument_filter(block) if kind == "call" else None
        self.blocks.append(block)
        return events + self.block_start(block) if self.request.stream else b""

    def _write(self, text: str) -> bytes:
        if not text:
            return b""
        self.blocks[-1].pieces.append(text)
        return self.block_delta(text) if self.request.stream else b""

    def _close(self) -> bytes:
        block, self._open = self._open, None
        if block is None:
            return b""
        events = self._write(self._filter.finish(block.is_cut)) if self._filter else b""
        return events + self.block_stop(block) if self.request.stream else b""
