"""Where a request is prepared, so that it holds up no running stream and no shorter request.

A short request is prepared on the worker's loop. Any other gets a thread, and the threads take turns: one runs for a
slice of time, and gives way at its next call of `pause`. Work that has no place to pause, such as decoding an image,
takes turns only with its own kind. So at most one request runs in each `Place`, which lets the blame note name it.
Responses use the same threads for whatever is heavy to write.
"""

import asyncio
import faulthandler
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from tailrace.ipc.blame import NOBODY

T = TypeVar("T")
SLICE_SECONDS = 0.005
DEADLINE_SECONDS = 60.0  # for all of a request's slices together, and so for any one
_THREADS_PER_SIZE = 4


class Place(IntEnum):
    """Where a handler runs: on the loop, on a thread that gives way at `pause`, or on one that cannot.

    The values are indices into the blame note.
    """

    LOOP = 0
    SLICED = 1
    UNSLICED = 2


class WrongPlace(BaseException):
    """The work has to begin again in another place. Like a cancellation, it must pass a handler's `except`."""

    def __init__(self, place: Place) -> None:
        self.place = place


@dataclass(eq=False)
class _Task:
    request_id: int
    turns: "_Turns"
    is_cancelled: bool = False
    slice_began: float = 0.0
    seconds_spent: float = 0.0


class _Current(threading.local):
    place: Place | None = None  # None: this thread is not preparing a request
    task: _Task | None = None


_current = _Current()


def pause() -> None:
    """Call this in any loop that grows with a request. Once the slice is over, it lets the others have their turns."""
    task = _current.task
    if task is not None and time.monotonic() - task.slice_began >= SLICE_SECONDS:
        task.turns.give_way(task)


def in_slices(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        pause()
        yield item


def require(place: Place) -> None:
    """Call this ahead of work that is too long for the places before `place`."""
    if _current.place is not None and _current.place < place:
        raise WrongPlace(place)


def prepare_on_loop(work: Callable[[], T]) -> T:
    _current.place = Place.LOOP
    try:
        return work()
    finally:
        _current.place = None


class Preparer:
    """Runs requests' handlers on threads that take turns."""

    def __init__(self, note: memoryview) -> None:
        self._note = note
        self._turns = {place: _Turns(place, note) for place in (Place.SLICED, Place.UNSLICED)}
        self._loop_turn = asyncio.Lock()

    async def wait_for_loop(self) -> None:
        """`pause` for work that stays on the loop. One waiter goes on at a time, and sockets are read in between."""
        async with self._loop_turn:
            await asyncio.sleep(0)

    async def run(self, work: Callable[[], T], request_id: int, num_bytes: int, place: Place) -> T:
        """If this is cancelled, the work ends with its slice."""
        task = _Task(request_id, self._turns[place])
        try:
            return await task.turns.submit(task, work, num_bytes)
        except WrongPlace as wrong:
            place = wrong.place
        finally:
            task.is_cancelled = True
        return await self.run(work, request_id, num_bytes, place)

    def exit_if_stuck(self) -> None:
        """A thread cannot be stopped, and the loop would go on sending heartbeats while one hangs."""
        for turns in self._turns.values():
            if (task := turns.running) and time.monotonic() - task.slice_began > DEADLINE_SECONDS:
                self._note[Place.LOOP] = task.request_id  # the item that is read first
                faulthandler.dump_traceback(2)
                os._exit(1)


class _Turns:
    """The threads of one place, of which one runs at a time, round robin.

    Bodies within a factor of four in size share a few threads, and queue for them. That bounds how many are half
    prepared at once, and no request waits for the end of one that is much larger.
    """

    def __init__(self, place: Place, note: memoryview) -> None:
        self.running: _Task | None = None
        self._place = place
        self._note = note
        self._threads: defaultdict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(_THREADS_PER_SIZE, "prepare")
        )
        self._queue: deque[_Task] = deque()  # it is the first one's turn
        self._queue_changed = threading.Condition()

    def submit(self, task: _Task, work: Callable[[], T], num_bytes: int) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads[num_bytes.bit_length() // 2].submit(self._run, task, work))

    def give_way(self, task: _Task) -> None:
        self._end_slice(task)
        self._begin_slice(task)

    def _run(self, task: _Task, work: Callable[[], T]) -> T:
        _current.place, _current.task = self._place, task
        try:
            self._begin_slice(task)
            return work()
        finally:
            self._end_slice(task)
            _current.place = _current.task = None

    def _begin_slice(self, task: _Task) -> None:
        with self._queue_changed:
            self._queue.append(task)
            self._queue_changed.wait_for(lambda: self._queue[0] is task)
        task.slice_began = time.monotonic()
        self.running, self._note[self._place] = task, task.request_id
        if task.is_cancelled:
            raise asyncio.CancelledError
        if task.seconds_spent > DEADLINE_SECONDS:
            raise ValueError(f"the request was still being prepared after {DEADLINE_SECONDS:.0f} s of work")

    def _end_slice(self, task: _Task) -> None:
        task.seconds_spent += time.monotonic() - task.slice_began
        self.running, self._note[self._place] = None, NOBODY
        with self._queue_changed:
            self._queue.popleft()
            self._queue_changed.notify_all()
