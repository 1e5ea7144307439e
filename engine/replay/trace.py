"""The trace format: a line of JSON a sequence, `{"steps": [[12], [7, 99, 4], ...]}`."""

import logging
from collections import defaultdict
from contextlib import suppress
from typing import Annotated

import msgspec

from tailrace.ipc.event_log import Event, Tokens
from tailrace.ipc.textfile import numbered_lines

log = logging.getLogger(__name__)
Steps = list[list[int]]


class _Line(msgspec.Struct):
    steps: list[list[Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]]]


def read_trace(path: str) -> list[Steps]:
    lines = []
    for number, text in numbered_lines(path):
        try:
            lines.append(msgspec.json.decode(text, type=_Line).steps)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f'{path}, line {number}: {error}; a line is like {{"steps": [[12], [7, 99]]}}') from None
    if not lines:
        raise ValueError(f"the trace {path} has no lines")
    return lines


class Recorder:
    """Appends to a trace what each request generated, for `--record`."""

    def __init__(self, path: str) -> None:
        try:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 - open for the life of the process
        except OSError as error:
            raise ValueError(f"cannot record to {path}: {error.strerror}") from None
        if self._file.seekable() and self._file.tell():
            self._file.seek(-1, 1)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")

    def write(self, events: list[Event]) -> None:
        """A line for each choice of one request."""
        choices: defaultdict[int, Steps] = defaultdict(list)
        for event in events:
            if isinstance(event, Tokens) and event.token_ids:
                choices[event.choice].append(event.token_ids)
        lines, num_written = b"".join(msgspec.json.encode(_Line(choices[i])) + b"\n" for i in sorted(choices)), 0
        try:
            while num_written < len(lines):  # the write that fills a disk is cut short, and only the next one fails
                num_written += self._file.write(lines[num_written:])
        except OSError as error:
            log.error("a request is missing from the trace: %s", error.strerror)
            if num_written and self._file.seekable():
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - num_written)
