"""Keeps the worker's blame note true while a request's code runs in turns with others."""

import types
from collections.abc import Awaitable, Generator
from typing import Any, TypeVar

from tailrace.ipc.blame import NOBODY

T = TypeVar("T")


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
