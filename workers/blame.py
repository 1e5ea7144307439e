"""Keeps the worker's blame note true while requests' plugins run in turns, in subtasks, in callbacks and in threads.

The note (`ipc.blame`) says whose code is running, so that the router can tell which request killed a worker.

A plugin is called with its request as the `Owner` in a context variable. asyncio copies that into every task and
callback that the plugin starts, where `BlamingLoop` reads it, and `trace_threads` carries it into threads.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar

import uvloop

from tailrace.ipc.blame import IN_THREADS, LOOP, NOBODY

log = logging.getLogger(__name__)
T = TypeVar("T")
# asyncio's own pool has a handful of threads, and a few calls that hang would hold up all later ones.
_MAX_POOL_THREADS = 8192
_ABANDONED_SECONDS = 10.0

_owner: ContextVar["Owner | None"] = ContextVar("owner", default=None)


class Blame:
    """One worker's note, and the requests whose plugins have threads at work."""

    def __init__(self, note: memoryview) -> None:
        self.note = note
        self._threaded: dict[Owner, int | None] = {}  # each with its item of the note, while there are enough
        self._free_items = list(IN_THREADS)
        self._lock = threading.Lock()

    def num_abandoned_threads(self) -> int:
        """Those that are still at work long after their requests have ended."""
        long_ago = time.monotonic() - _ABANDONED_SECONDS
        with self._lock:
            return sum(owner.num_threads for owner in self._threaded if owner.ended_at and owner.ended_at < long_ago)

    def count_thread(self, owner: "Owner", change: int) -> None:
        with self._lock:
            owner.num_threads += change
            if owner not in self._threaded:
                item = self._threaded[owner] = self._free_items.pop() if self._free_items else None
                if item is not None:
                    self.note[item] = owner.request_id
            elif not owner.num_threads and (item := self._threaded.pop(owner)) is not None:
                self.note[item] = NOBODY
                self._free_items.append(item)


class Owner:
    """A request, as the one that answers for what its plugins do."""

    __slots__ = ("blame", "ended_at", "is_awaiting", "num_threads", "request_id")

    def __init__(self, blame: Blame, request_id: int) -> None:
        self.blame = blame
        self.request_id = request_id
        self.num_threads = 0
        self.is_awaiting = False  # what a plugin returned
        self.ended_at: float | None = None

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """On the loop."""
        note, token = self.blame.note, _owner.set(self)
        before, note[LOOP] = note[LOOP], self.request_id
        try:
            return function(*arguments)
        finally:
            note[LOOP] = before
            _owner.reset(token)

    async def wait_for(self, awaitable: Awaitable[T]) -> T:
        self.is_awaiting = True
        try:
            return await awaitable
        finally:
            self.is_awaiting = False

    def run_callback(self, callback: Callable[..., object], *arguments: object) -> None:
        """asyncio lets `sys.exit` in a task stop the whole loop. Whoever awaits that task gets the exception too."""
        note = self.blame.note
        note[LOOP] = self.request_id
        try:
            callback(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            log.warning("a plugin raised %r in a task or a callback; its worker goes on", error)
        finally:
            note[LOOP] = NOBODY


class BlamingLoop(uvloop.Loop):
    """Names a callback's owner in the note while it runs. Each step of a task is such a callback."""

    def __init__(self) -> None:
        super().__init__()
        self.set_default_executor(ThreadPoolExecutor(_MAX_POOL_THREADS, "plugin"))

    def call_soon(self, *call: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(*_owned(call, context), context=context)

    def call_soon_threadsafe(self, *call: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon_threadsafe(*_owned(call, context), context=context)

    def call_later(self, delay: float, *call: Any, context: Context | None = None) -> asyncio.TimerHandle:  # type: ignore[override]
        return super().call_later(delay, *_owned(call, context), context=context)  # uvloop's `call_at` comes here too

    def add_reader(self, descriptor: Any, *call: Any) -> None:  # type: ignore[override]
        super().add_reader(descriptor, *_owned(call, None))

    def add_writer(self, descriptor: Any, *call: Any) -> None:  # type: ignore[override]
        super().add_writer(descriptor, *_owned(call, None))


def _owned(call: tuple[Any, ...], context: Context | None) -> tuple[Any, ...]:
    owner = _owner.get() if context is None else context.get(_owner)
    return call if owner is None else (owner.run_callback, *call)


def trace_threads() -> None:
    """For the whole process. Python has no hook for this, and tracing libraries replace the same two methods."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def traced_start(thread: threading.Thread) -> None:
        if (owner := _owner.get()) is not None:
            thread.run = partial(_run_counted, owner, thread.run)  # type: ignore[method-assign]
        start(thread)

    def traced_submit(pool: ThreadPoolExecutor, function: Any, /, *arguments: Any, **named: Any) -> Future[Any]:
        if (owner := _owner.get()) is None:
            return submit(pool, function, *arguments, **named)
        # In an empty context, or a thread that the pool starts now would be this owner's for good.
        return Context().run(submit, pool, _run_counted, owner, partial(function, *arguments, **named))

    threading.Thread.start = traced_start  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = traced_submit  # type: ignore[method-assign,assignment]


def _run_counted(owner: Owner, function: Callable[[], T]) -> T:
    owner.blame.count_thread(owner, +1)
    token = _owner.set(owner)
    try:
        return function()
    finally:
        _owner.reset(token)
        owner.blame.count_thread(owner, -1)
