"""Shows an OpenAI event stream as it comes: the answer on standard output, and its reasoning on standard error."""

import io
import sys
from collections.abc import Iterable
from typing import Any, TextIO

import msgspec

from tailrace.errors import RequestError

# Control characters are removed on a terminal, or a model's output could move the cursor or change its settings.
_CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


class Answer:
    """Shows one answer, and keeps its text for the conversation's history."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._finish_reason: str | None = None
        self._open_line: TextIO | None = None  # the stream whose last line has not been ended
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def show(self, chunks: Iterable[bytes]) -> None:
        """Each chunk holds whole lines."""
        try:
            for chunk in chunks:
                for line in chunk.split(b"\n"):
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        self._show_event(msgspec.json.decode(line[5:]))
        finally:
            self._end_line()
        if self._finish_reason is None:
            raise RequestError("the server ended the stream before the answer was complete")
        if self._finish_reason == "length":
            print("[cut off by --max-tokens or the end of the context]", file=sys.stderr)

    def _show_event(self, event: dict[str, Any]) -> None:
        if error := event.get("error"):
            raise RequestError(str(error.get("message") if isinstance(error, dict) else error))
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                self._write(sys.stderr, reasoning, "\x1b[2m{}\x1b[0m")
            if text := delta.get("content"):
                self.texts.append(text)
                self._write(sys.stdout, text, "{}")
            self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _write(self, stream: TextIO, text: str, style: str) -> None:
        if stream is not self._open_line:
            self._end_line()
        self._open_line = None
        stream.write(style.format(text.translate(_CONTROLS)) if stream.isatty() else text)
        stream.flush()
        self._open_line = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        stream, self._open_line = self._open_line, None
        if stream is not None:
            print(file=stream, flush=True)
