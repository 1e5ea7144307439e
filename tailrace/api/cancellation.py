"""Tells a task that was cancelled from one that ran into a timeout. asyncio raises `CancelledError` in both."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any


def call_if_task_ends_cancelled(callback: Callable[[], None]) -> None:
    """Call this while handling a `CancelledError`. By the loop's next turn, a timeout has taken its cancel back."""
    task = asyncio.current_task()
    if task is None or _belongs_to_wait_for(task):
        return

    def look_again() -> None:
        if task.cancelling():
            task.add_done_callback(lambda _: callback() if task.cancelled() else None)

    task.get_loop().call_soon(look_again)


def _belongs_to_wait_for(task: asyncio.Task[Any]) -> bool:
    """In Python 3.11 alone, `wait_for` runs its argument in a task of its own, and cancels that when time is up."""
    if sys.version_info >= (3, 12):
        return False
    release = asyncio.tasks._release_waiter  # type: ignore[attr-defined]
    return any(getattr(callback, "func", None) is release for callback, _ in task._callbacks or ())
