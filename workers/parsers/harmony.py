"""gpt-oss's output: messages, each with a header that names its channel and perhaps a recipient.

The `analysis` channel is reasoning, a message to a function is a call, and `commentary` and `final` are content.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.plugins.parser import Content, Reasoning, ToolArguments, ToolCallStart
from tailrace.workers.parsers.markup import SPACE, Markup, Markups
from tailrace.workers.parsers.notations.notation import read_json
from tailrace.workers.parsers.reader import Kind, Reader, Reading

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_MESSAGE = "<|message|>"
_HEADERS = [Markup(f"{start}$header{_MESSAGE}") for start in _HEADER_STARTS]
_BOUNDARIES = Markups(*_HEADERS, *map(Markup, _ENDS))
_FIRST_HEADER = Markups(Markup(f"to=$header{_MESSAGE}", lead=SPACE))  # the prompt has written `<|start|>assistant`
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")


class HarmonyReader(Reader):
    """Gives reasoning, content and calls, so it serves as both of a job's parsers."""

    kind = "tool"
    markers = (*_ENDS, *_HEADER_STARTS, _MESSAGE, "<|constrain|>")

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._header = ""  # of the message that the prompt leaves open
        self._kinds: set[Kind] = set()  # those that have had a message

    def start(self, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        self._names = {tool["function"]["name"] for tool in tools}
        header, opened, body = prompt.rpartition("<|start|>")[2].partition(_MESSAGE)
        self._header = header if opened and not body.endswith(_ENDS) else ""

    def read(self) -> Reading[None]:
        header = self._header
        if not header and (found := (yield from self.match(_FIRST_HEADER))):
            self.drop(found[1])
            header = found[1][0]
        elif self.is_cut and self.text.lstrip().startswith("to="):
            return
        while True:
            kind = yield from self._begin_message(header)
            if (found := (yield from self.pass_until(_BOUNDARIES, kind))) is None:
                break
            self.drop(found[1])
            header = found[1][0] if found[0] < len(_HEADERS) else ""
        if not self.text.startswith(_HEADER_STARTS, self.at):
            self.held.append(self.take(len(self.text)))
            self.release(kind)

    def _begin_message(self, header: str) -> Reading[Kind]:
        """Returns the kind of its text. With no header, that is whatever stands between two messages."""
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        if recipient and (recipient[1] or recipient[2] in self._names):
            self.parts.append(ToolCallStart(recipient[2]))
            yield from self.skip_over()
            if (yield from self.match(_BOUNDARIES)) or self.ended:
                self.give(ToolArguments, "" if self.is_cut else "{}")
            elif (yield from self.peek()) == "{":
                yield from read_json(self)
            return ToolArguments
        if not header:
            yield from self.span()
            return Content
        # A message to a built-in tool, which no client has offered, is not meant for the user either.
        kind: Kind = Reasoning if recipient or (channel and channel[1] == "analysis") else Content
        self.give(kind, "\n" if kind in self._kinds else "")
        self._kinds.add(kind)
        return kind
