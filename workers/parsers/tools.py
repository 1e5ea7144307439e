"""How each model family marks its tool calls. Whitespace that only separates calls is dropped."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.plugins.parser import Content
from tailrace.workers.parsers.json_calls import JsonCallReader
from tailrace.workers.parsers.reader import Reading

_WORD = re.compile(r"[\w.:-]*")


class _MarkedCallReader(JsonCallReader):
    """Content, with calls wherever the first of `markers` stands."""

    kind = "tool"

    def read(self) -> Reading[None]:
        yield from self.read_from_gap(after_call=False)

    def read_from_gap(self, after_call: bool) -> Reading[None]:
        marker = self.markers[0]
        while True:
            if not after_call or "".join(self.held).strip(" \t\r\n,;"):
                self.release()
            yield from self.span()
            if after_call and not (yield from self.peek()):
                return
            if not (yield from self.accept(marker)):
                self.release()
                if not (yield from self.pass_until(marker, Content)):
                    return
            after_call = yield from self.read_after_marker()

    def read_after_marker(self) -> Reading[bool]:
        """True if a call opened."""
        return (yield from self.read_calls())


class HermesParser(_MarkedCallReader):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, which Qwen also writes."""

    name = "hermes"
    markers = ("<tool_call>", "</tool_call>")

    def read_after_marker(self) -> Reading[bool]:
        if not (yield from self.read_calls()):
            return False
        closing = self.markers[1]
        is_bare = not "".join(self.held).strip(" \t\r\n,;")
        if is_bare and (yield from self.accept(closing)):
            self.held.clear()
        elif is_bare and self.ended and closing.startswith(self.text[self.at :]):
            self.take(len(self.text))  # the output was cut inside the tag
        return True


class MistralParser(_MarkedCallReader):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or the newer `[TOOL_CALLS]name[ARGS]{...}`."""

    name = "mistral"
    markers = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def read_after_marker(self) -> Reading[bool]:
        yield from self.span()
        name = yield from self.span(_WORD)
        if not name:
            return (yield from self.read_calls())
        if (yield from self.accept("[CALL_ID]")):
            yield from self.span(_WORD)
        yield from self.accept("[ARGS]")
        yield from self.span()
        if (yield from self.peek()) != "{":
            return False
        yield from self.read_arguments(name)
        return True


class LlamaParser(_MarkedCallReader):
    """`{"name": ..., "parameters": ...}`, after `<|python_tag|>` or as the start of the output."""

    name = "llama3_json"
    markers = ("<|python_tag|>",)

    _names: frozenset[str] = frozenset()

    def start(self, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        self._names = frozenset(tool["function"]["name"] for tool in tools)

    def read(self) -> Reading[None]:
        called = yield from self.read_calls(self._names)
        yield from self.read_from_gap(after_call=called)


class ForcedCallParser(JsonCallReader):
    """For a `tool_choice` that demands a call: a grammar then makes any model write its calls as bare JSON."""

    name = "forced"
    kind = "tool"

    def read(self) -> Reading[None]:
        if (yield from self.read_calls()) and not "".join(self.held).strip():
            yield from self.span()
            if not (yield from self.peek()):
                return
        yield from self.pass_the_rest()
