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
    def __init__(self, constraints: Constraints) -> None:
        self._constraints = constraints
        self._pool = ThreadPoolExecutor(_THREADS, "grammar", initializer=_give_way)
        self._jobs: dict[int, Future[Any]] = {}  # by request
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self._has_rung = False  # spares every step a system call

    def fileno(self) -> int:
        """Readable when `finished` may have something."""
        return self._bell.fileno()

    def accept(self, order: CompileGrammar) -> None:
        self._constraints.grammars.pop(order.request_id, None)
        if job := self._jobs.pop(order.request_id, None):
            job.cancel()
        if order.grammar is None:
            return
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._jobs[order.request_id] = job = self._pool.submit(self._constraints.library.compile, order.grammar)
        job.add_done_callback(self._ring)

    def finished(self) -> Iterator[tuple[int, str | None]]:
        """Each request whose grammar is now ready, or has this error."""
        if not self._has_rung:
            return
        self._has_rung = False
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        for request_id in [request_id for request_id, job in self._jobs.items() if job.done()]:
            job = self._jobs.pop(request_id)
            error = job.exception()
            if error is None:
                self._constraints.grammars[request_id] = job.result()
            elif not isinstance(error, ValueError):
                log.error("compiling a grammar failed", exc_info=error)
            yield request_id, None if error is None else str(error) or type(error).__name__

    def _ring(self, job: Future[Any]) -> None:
        with suppress(BlockingIOError):  # it is ringing already
            self._ringer.send(b"\0")
        self._has_rung = True


def _give_way() -> None:
    """Where cores are few, the step's threads come first. Only on Linux does a thread have a priority of its own."""
    if sys.platform == "linux":
        os.nice(10)
