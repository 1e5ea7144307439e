"""Keeps the worker's blame note true while a request's code runs in turns with others, or on a thread."""

import faulthandler
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from tailrace.ipc.blame import NOBODY

T = TypeVar("T")
_THREAD_DEADLINE_SECONDS = 60.0


def blamed_on_thread(work: Callable[[], T], note: memoryview, request_id: int) -> T:
    """Runs `work` on the worker's one preparing thread, with the request named in the note.

    The loop would go on sending heartbeats if the thread hung, so the process exits if the work misses a deadline.
    """
    note[-1] = request_id
    faulthandler.dump_traceback_later(_THREAD_DEADLINE_SECONDS, exit=True, file=2)
    try:
        return work()
    finally:
        faulthandler.cancel_dump_traceback_later()
        note[-1] = NOBODY


@types.coroutine
def blamed(awaitable: Awaitable[T], note: memoryview, request_id: int) -> Generator[Any, Any, T]:
    """Await, with the request named in the note whenever the awaitable's own code is running, and only then."""

    async def wait() -> T:
        return await awaitable

    turns = wait()
    resume: Any = turns.send
    value: Any = None
    while True:
        note[0] = request_id
        try:
            waiting_for = resume(value)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            note[0] = NOBODY
        try:
            resume, value = turns.send, (yield waiting_for)
        except BaseException as error:
            resume, value = turns.throw, error
