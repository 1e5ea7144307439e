"""OpenAI's streams as LMI sends them: one chunk a line, with no `data:` and no `[DONE]`."""

from typing import Any

from tailrace.plugins.formatter import Delta, Usage
from tailrace.workers.protocols.calling import Wrapper
from tailrace.workers.protocols.lmi.formatters import CONTENT_TYPES


def events_of(written: Any) -> list[bytes]:
    """The events that one of our OpenAI formatters wrote, each without the blank line that ends it."""
    return (written or b"").split(b"\n\n")[:-1]


class JsonLines(Wrapper):
    def start(self) -> bytes:
        written = super().start()
        self.content_type = CONTENT_TYPES["jsonlines"]
        return _as_lines(written)

    def format(self, delta: Delta) -> bytes:
        return _as_lines(self.inner.format(delta))

    def finish(self, usage: Usage) -> bytes:
        return _as_lines(self.inner.finish(usage))

    def error(self, status: int, message: str) -> bytes:
        return _as_lines(self.inner.error(status, message))


def _as_lines(written: Any) -> bytes:
    return b"".join(event.removeprefix(b"data: ") + b"\n" for event in events_of(written) if event != b"data: [DONE]")
