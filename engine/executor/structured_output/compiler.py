"""Grammars are compiled on threads, so that running streams go on. Everything else here happens on the step loop."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.ipc.plans import CompileGrammar

log = logging.getLogger(__name__)

_THREADS = 2  # so that one slow grammar does not hold up all the others
_SWITCH_SECONDS = 0.0001  # the step loop gives up the GIL hundreds of times a step, and must get it back at once


class Compiler:
    """Hands compiled grammars to `Constraints`. A thread that finishes wakes the step loop through a socket."""

    def __init__(self, constraints: Constraints) -> None:
        self._constraints = constraints
        self._pool = ThreadPoolExecutor(_THREADS, "grammar", initializer=_lower_priority)
        self._jobs: dict[int, Future[Any]] = {}  # by request
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._has_news = False  # so that a step need not read the socket to learn that it is empty

    def fileno(self) -> int:
        """Readable when `finished` may have something."""
        return self._wakeup_reader.fileno()

    def accept(self, command: CompileGrammar) -> None:
        self._constraints.grammars.pop(command.request_id, None)
        if job := self._jobs.pop(command.request_id, None):
            job.cancel()
        if command.grammar is None:
            return
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._jobs[command.request_id] = job = self._pool.submit(self._constraints.library.compile, command.grammar)
        job.add_done_callback(self._wake)

    def finished(self) -> Iterator[tuple[int, str | None]]:
        """Each request whose grammar is now ready, or has this error."""
        if not self._has_news:
            return
        self._has_news = False
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        for request_id in [request_id for request_id, job in self._jobs.items() if job.done()]:
            job = self._jobs.pop(request_id)
            error = job.exception()
            if error is None:
                self._constraints.grammars[request_id] = job.result()
            elif not isinstance(error, ValueError):
                log.error("compiling a grammar failed", exc_info=error)
            yield request_id, None if error is None else str(error) or type(error).__name__

    def _wake(self, job: Future[Any]) -> None:
        with suppress(BlockingIOError):  # the socket is full of wake-ups already
            self._wakeup_writer.send(b"\0")
        self._has_news = True


def _lower_priority() -> None:
    """Where cores are few, the step's threads come first. Only on Linux does a thread have a priority of its own."""
    if sys.platform == "linux":
        os.nice(10)
