"""The log of each of an engine's processes. It goes to standard error, whose reader may stall without stalling us."""

import json
import logging
import os
import queue
import re
import select
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context
from datetime import datetime

_MAX_WAITING_LINES = 1000
_PATIENCE_SECONDS = 0.1
PERIOD_SECONDS, MAX_LINES_PER_PERIOD = 10.0, 50  # of lines that clients can cause at will
_PLAIN_WORD = re.compile(r"[\w./:+-]+", re.ASCII)


def start_logging(name: str, level: str, log_format: str = "text") -> None:
    handler = ImpatientHandler(2)
    handler.setFormatter(JsonFormatter(name) if log_format == "json" else TextFormatter(name))
    handler.addFilter(RepeatLimit())
    logging.basicConfig(handlers=[handler])
    for package in ("__main__", "tailrace"):
        logging.getLogger(package).setLevel(level.upper())


@contextmanager
def lines_held() -> Iterator[None]:
    """Until the block's end, for what is logged while the settings that choose the log's format are being read."""
    from logging.handlers import BufferingHandler

    package, holder = logging.getLogger("tailrace"), BufferingHandler(_MAX_WAITING_LINES)
    package.addHandler(holder)
    try:
        yield
    finally:
        package.removeHandler(holder)
        for record in holder.buffer:
            package.handle(record)


def log_fields(log: logging.Logger, level: int, message: str, fields: Mapping[str, object]) -> None:
    """A line for programs to read. As text it has `name=value` for each field that is not None."""
    log.log(level, message, extra={"fields": fields})


class RepeatLimit(logging.Filter):
    """Bounds the warnings and errors from each line of code, such as the traceback of a plugin that always fails."""

    def __init__(self) -> None:
        super().__init__()
        self._periods: dict[tuple[str, int], tuple[float, int]] = {}  # when it began, and the records since

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or hasattr(record, "fields"):
            return True
        source = record.pathname, record.lineno
        began, count = self._periods.get(source, (record.created, 0))
        if not 0 <= record.created - began < PERIOD_SECONDS:
            if count > MAX_LINES_PER_PERIOD:
                record.msg = f"{record.msg} ({count - MAX_LINES_PER_PERIOD} earlier lines like this were left out)"
            began, count = record.created, 0
        self._periods[source] = began, count + 1
        return count < MAX_LINES_PER_PERIOD


class TextFormatter(logging.Formatter):
    """`--log-format text`. `name` is the process's."""

    def __init__(self, name: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)s {name}: %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        return " ".join([super().format(record), *(f"{k}={_quoted(v)}" for k, v in fields if v is not None)])


def _quoted(value: object) -> object:
    """A client chooses some values, and must not be able to forge a field or a line with them."""
    return json.dumps(value) if isinstance(value, str) and not _PLAIN_WORD.fullmatch(value) else value


class JsonFormatter(logging.Formatter):
    """`--log-format json`: one object a line."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "process": self._name, "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


class ImpatientHandler(logging.Handler):
    """A thread writes each line. The caller waits a moment for that, so that a process which dies next has said why.

    It does not wait for a line of `log_fields`, of which there may be one for every request.
    """

    _num_dropped: int
    _written: threading.Event  # of the latest line

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._writer_pid = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._writer_pid != os.getpid():  # the first line, or the first since a fork
            self._start_writer()
        try:
            line = self.format(record)
        except Exception:
            self.handleError(record)
            return
        if self._lines.qsize() >= _MAX_WAITING_LINES:
            self._num_dropped += 1
            return
        if self._num_dropped:
            notice = f"({self._num_dropped} lines were dropped, since the log was not read)"
            line = f"{self.format(logging.makeLogRecord({'msg': notice, 'levelname': 'WARNING'}))}\n{line}"
        is_stalled, self._written, self._num_dropped = not self._written.is_set(), threading.Event(), 0
        self._lines.put((f"{line}\n".encode(errors="backslashreplace"), self._written))
        if not is_stalled and not hasattr(record, "fields"):
            self.flush()

    def flush(self) -> None:
        if self._writer_pid == os.getpid():
            self._written.wait(_PATIENCE_SECONDS)

    def _start_writer(self) -> None:
        self._writer_pid = os.getpid()
        self._num_dropped = 0
        self._lines: queue.SimpleQueue[tuple[bytes, threading.Event]] = queue.SimpleQueue()
        self._written = threading.Event()
        self._written.set()
        # In an empty context, or the thread would count as that of the request whose plugin happened to log first.
        Context().run(threading.Thread(target=self._write, name="log", daemon=True).start)

    def _write(self) -> None:
        while True:
            # All that wait, since a busy caller lets this thread run only every few milliseconds.
            lines = [self._lines.get(), *(self._lines.get() for _ in range(self._lines.qsize()))]
            for data in _in_pieces([line for line, _ in lines]):
                with suppress(OSError):  # the disk is full, or the reader has gone
                    while data:
                        data = data[os.write(self._descriptor, data) :]
            for _, written in lines:
                written.set()


def _in_pieces(lines: list[bytes]) -> list[bytes]:
    """Whole lines, joined up to the size that a pipe takes without mixing in what other processes write."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > select.PIPE_BUF:
            pieces.append(b"")
        pieces[-1] += line
    return pieces
