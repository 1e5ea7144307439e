"""The log of each of an engine's processes. It goes to standard error, whose reader may stall without stalling us."""

import logging
import os
import queue
import threading
from contextlib import suppress
from contextvars import Context

_MAX_WAITING_LINES = 1000
_PATIENCE_SECONDS = 0.1


def start_logging(name: str, level: str) -> None:
    line = f"%(asctime)s %(levelname)s {name}: %(message)s"
    logging.basicConfig(format=line, datefmt="%H:%M:%S", handlers=[ImpatientHandler(2)])
    for package in ("__main__", "tailrace"):
        logging.getLogger(package).setLevel(level.upper())


class ImpatientHandler(logging.Handler):
    """A thread writes each line. The caller waits a moment for that, so that a process which dies next has said why."""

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
            line = f"({self._num_dropped} lines were dropped, since the log was not read)\n{line}"
        is_stalled, self._written, self._num_dropped = not self._written.is_set(), threading.Event(), 0
        self._lines.put((f"{line}\n".encode(errors="backslashreplace"), self._written))
        if not is_stalled:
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
            data, written = self._lines.get()
            with suppress(OSError):  # the disk is full, or the reader has gone
                while data:
                    data = data[os.write(self._descriptor, data) :]
            written.set()
