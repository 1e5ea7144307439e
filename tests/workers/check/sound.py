"""Plugins with nothing wrong, in many styles."""

import asyncio
import base64
import html
import json
import time
import uuid

import msgspec

from tailrace import Content, Formatter, Parser, ToolArguments, ToolCallStart


class Plain(Formatter):
    name = "plain"

    async def format(self, delta):
        await asyncio.sleep(0)
        return html.escape(delta.text.upper())

    def finish(self, usage):
        return f"\n[{usage.completion_tokens} tokens at {time.time()}]"


class Lines(Formatter):
    name = "lines"
    count = 0

    def format(self, delta):
        self.count += 1
        fields = {"id": str(uuid.uuid4()), "step": self.count, "at": time.time(), "ids": delta.token_ids}
        return json.dumps(fields | {"text": delta.text or None, "done": bool(delta.finish_reason)}) + "\n"


class RawEvents(Formatter):
    name = "raw-events"

    def format(self, delta):
        return f"data: {delta.text}\n\n" if delta.text else ": ping\n\n"

    def finish(self, usage):
        return "data: [DONE]\n\n"


class LineEach(Formatter):
    name = "line-each"

    def format(self, delta):
        return delta.text + "\n"


class WithWhole(Formatter):
    name = "with-whole"

    def start(self):
        self.texts = [""] * self.request.n

    def format(self, delta):
        self.texts[delta.index] += delta.text
        ending = {"whole": self.texts[delta.index], "reason": delta.finish_reason} if delta.finish_reason else {}
        return f"data: {json.dumps({'tokens': [token.text for token in delta.tokens], **ending})}\n\n"


class WholeLines(Formatter):
    name = "whole-lines"
    held = ""

    def format(self, delta):
        ready, newline, self.held = (self.held + delta.text).rpartition("\n")
        return f"<p>{ready}{newline}</p>" if newline else None

    def finish(self, usage):
        return f"<p>{self.held}</p>"


class Typewriter(Formatter):
    name = "typewriter"

    def format(self, delta):
        return "".join(json.dumps({"key": character}) + "\n" for character in delta.text)


class Binary(Formatter):
    name = "binary"

    def format(self, delta):
        return msgspec.msgpack.encode([delta.text, delta.token_ids, delta.finish_reason])


class Opaque(Formatter):
    name = "opaque"

    def format(self, delta):
        return base64.b64encode(delta.text.encode()) + b"\n"


class Ids(Formatter):
    name = "ids"

    def format(self, delta):
        return ",".join(map(str, delta.token_ids)) + "\n"


class AtTheEnd(Parser):
    name, kind = "at-the-end", "tool"
    text = ""

    def feed(self, text):
        self.text += text
        return []

    def finish(self):
        before, tag, rest = self.text.partition("<call>")
        return [Content(before), ToolCallStart("find"), ToolArguments(rest)] if tag else [Content(before)]
