"""A link on an asyncio loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Generic, TypeVar

import zmq

from tailrace.ipc.sockets import Link

M = TypeVar("M")


class LoopLink(Generic[M]):
    """Hands every arriving message to `handle`, and calls `end_batch` after those that waited together.

    ZeroMQ's descriptor signals a change, not a state, and a send can swallow that signal; so the socket is looked at
    again after every send, and after every batch.
    """

    def __init__(
        self, link: Link[M], handle: Callable[[M], object], end_batch: Callable[[], object] = lambda: None
    ) -> None:
        self.link = link
        self._handle = handle
        self._end_batch = end_batch
        self._loop = asyncio.get_running_loop()
        self._descriptor: int = link.socket.get(zmq.FD)  # type: ignore[assignment]
        self._is_due = False
        self._loop.add_reader(self._descriptor, self._read)
        self._look_again()

    def send(self, message: object) -> None:
        self.link.send(message)
        self._look_again()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self.link.close()

    def _look_again(self) -> None:
        if not self._is_due and self.link.is_readable():
            self._is_due = True
            self._loop.call_soon(self._read, context=Context())  # not in that of whoever happened to send

    def _read(self) -> None:
        self._is_due = False
        if self.link.socket.closed:
            return
        try:
            for message in self.link.receive():
                self._handle(message)
            self._end_batch()
        finally:
            self._look_again()
