"""Slow work runs on threads, so that running streams go on. Everything else here happens on the step loop."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

_SWITCH_SECONDS = 0.0001  # the step loop gives up the GIL hundreds of times a step, and must get it back at once


class BackgroundJobs:
    """Jobs by key. A thread that finishes one wakes the step loop through a socket."""

    def __init__(self, name: str, num_threads: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(num_threads, name, initializer=_lower_priority)
        self._jobs: dict[int, Future[Any]] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._has_news = False  # so that a step need not read the socket to learn that it is empty

    def fileno(self) -> int:
        """Readable when `finished` may have something."""
        return self._wakeup_reader.fileno()

    def submit(self, key: int, work: Callable[[], object]) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._jobs[key] = job = self._pool.submit(work)
        job.add_done_callback(self._wake)

    def cancel(self, key: int) -> None:
        if job := self._jobs.pop(key, None):
            job.cancel()

    def finished(self) -> Iterator[tuple[int, Any, str | None]]:
        """The key of each job that has ended, with its result or else its error."""
        if not self._has_news:
            return
        self._has_news = False
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        for key in [key for key, job in self._jobs.items() if job.done()]:
            job = self._jobs.pop(key)
            if (error := job.exception()) is None:
                yield key, job.result(), None
                continue
            if not isinstance(error, ValueError):
                log.error("a job of the %s thread failed", self._name, exc_info=error)
            yield key, None, str(error) or type(error).__name__

    def _wake(self, job: Future[Any]) -> None:
        with suppress(BlockingIOError):  # the socket is full of wake-ups already
            self._wakeup_writer.send(b"\0")
        self._has_news = True


def _lower_priority() -> None:
    """Where cores are few, the step's threads come first. Only on Linux does a thread have a priority of its own."""
    if sys.platform == "linux":
        os.nice(10)
