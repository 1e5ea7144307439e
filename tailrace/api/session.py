"""A connection to an engine that any thread may use. One thread of its own does all the talking.

Every request that is submitted ends exactly once. Those that the engine has no room for wait here, in order.

Ctrl-C can strike a caller between any two bytecodes, so callers hold no lock and keep no books: all that they do is put
one call on the thread's loop. Should a caller be stopped before it has woken the loop, the next sweep does that.
"""

import asyncio
import heapq
import itertools
import os
import queue
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from tailrace.api.inbox import Inbox
from tailrace.api.watch import WatchedConnection
from tailrace.errors import EngineError, exception_for
from tailrace.ipc.client import Error
from tailrace.ipc.codec import encode
from tailrace.ipc.commands import OperatorCommand, Pause, Result, Sleep
from tailrace.ipc.control import Address
from tailrace.ipc.status import Status

T = TypeVar("T")
_RETRY_SECONDS = 0.25
_SWEEP_SECONDS = 0.1
ABORTED = Error(499, "the request was aborted")
FORKED = Error(503, "this engine belongs to the process that this one was forked from; make a new Client")


class Ticket(Inbox):
    """One submitted request: the caller reads its chunks from here, and the connection delivers them here."""

    def __init__(self, session: "Session", number: int, route: str, body: Raw) -> None:
        super().__init__(session._wake_soon)
        self.number = number
        self.request: tuple[str, Raw] | None = route, body  # kept until it is admitted
        self.headers: dict[str, str] | None = None
        self.wire_id: int | None = None  # while it is sent
        self.is_aborted = False
        self.reader: weakref.ref[object] | None = None  # once that is gone, the request is aborted
        self._session = session

    def __lt__(self, other: "Ticket") -> bool:
        return self.number < other.number

    @property
    def is_unwanted(self) -> bool:
        return self.is_aborted or (self.reader is not None and self.reader() is None)

    def abort(self) -> None:
        self.is_aborted = True  # enough for the sweep, if the next line is never reached
        if not self.has_ended:
            self._session.abort([self])

    def on_head(self, content_type: str) -> None:
        self.request = None

    on_data = Inbox.put

    def on_end(self, error: Error | None) -> None:
        self._session._settle(self, error)


class Session:
    """Sends up to `max_open` requests at a time, fewer while the engine answers 429, and fills each one's `Ticket`."""

    def __init__(self, address: Address, max_open: int = 1024) -> None:
        self.failure: str | None = None  # why it takes no more requests
        self._max_open = self._window = max_open
        self._open: set[Ticket] = set()
        self._numbers = itertools.count(1)
        self._backlog: list[Ticket] = []  # a heap
        self._to_wake: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        self._has_stopped = False
        self._pid = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="tailrace", daemon=True)
        try:
            self._thread.start()
            self._connection = self._wait_for(partial(self._connect, address))
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def next_number(self) -> int:
        return next(self._numbers)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(FORKED.message)
        if self.failure is not None:
            raise EngineError(self.failure)

    def prepare(self, route: str, body: object, number: int | None = None) -> Ticket:
        """`body` is a map, or JSON as bytes. Holding the ticket before it is sent, a caller can always abort it."""
        return Ticket(self, number or self.next_number(), route, Raw(encode(body)))

    def send(self, ticket: Ticket) -> None:
        self._post(self._enqueue, ticket)
        self.check_open()  # afterwards: if it was still open, the ticket is ahead of the order to stop

    def submit(self, route: str, body: object) -> Ticket:
        self.send(ticket := self.prepare(route, body))
        return ticket

    def abort(self, tickets: Sequence[Ticket]) -> None:
        self._post(self._abort, tickets)

    def ask(self, route: str, body: object) -> bytes:
        return b"".join(self.submit(route, body))

    def check(self) -> None:
        """Raises `EngineError` unless an engine answers."""
        try:
            self._wait_for(self._connection.health)
        except ConnectionError:
            raise EngineError(self._connection.silence()) from None

    def status(self) -> Status:
        try:
            return self._wait_for(self._connection.status)
        except ConnectionError as error:
            raise EngineError(str(error)) from None

    def operate(self, key: bytes, command: OperatorCommand) -> Result:
        """Waits for as long as the command takes. After a Ctrl-C, the engine still carries it out."""
        self.check_open()
        try:
            if isinstance(command, Pause | Sleep) and command.mode == "wait":
                self._wait_for(partial(self._until_admitted, self.next_number()))
            result = self._wait_for(partial(self._connection.operate, key, command))
        except ConnectionError as error:
            raise EngineError(str(error)) from None
        if result.error:
            raise exception_for(result.error_status, result.error)
        return result

    def close(self, reason: str) -> None:
        """Open requests end with this error."""
        if os.getpid() != self._pid:
            return
        self.failure = self.failure or reason
        self._post(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Not through a `concurrent.futures.Future`, whose lock a Ctrl-C could leave held."""
        outcome: queue.SimpleQueue[asyncio.Task[T]] = queue.SimpleQueue()
        self._post(lambda: self._loop.create_task(work()).add_done_callback(outcome.put))
        while True:
            with suppress(queue.Empty):
                return outcome.get(timeout=_SWEEP_SECONDS).result()
            self.check_open()

    def _post(self, action: Callable[..., None], *arguments: object) -> None:
        if os.getpid() == self._pid:
            with suppress(RuntimeError):  # the loop has closed, and every request has ended
                self._loop.call_soon_threadsafe(action, *arguments)

    # The rest runs on the session's thread.

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _connect(self, address: Address) -> WatchedConnection:
        self._sweep()
        return WatchedConnection(address, self._lose_all)

    async def _until_admitted(self, number: int) -> None:
        """Until the engine has every request before this number, so that it counts them as open."""
        while True:
            await self._connection.health()  # the answer comes behind any 429, which puts a request back
            if not (self._backlog and self._backlog[0].number < number):
                return
            await asyncio.sleep(_SWEEP_SECONDS)

    def _sweep(self) -> None:
        """Finds the requests whose readers are gone. A finalizer would swallow a Ctrl-C that struck inside it."""
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        self._abort([ticket for ticket in self._open if ticket.is_unwanted])

    def _enqueue(self, ticket: Ticket) -> None:
        if not self._has_stopped:  # else its caller gets an exception from `send`
            heapq.heappush(self._backlog, ticket)
            self._send()

    def _abort(self, tickets: Sequence[Ticket]) -> None:
        for ticket in sorted(tickets, reverse=True):  # newest first, or ending a running one would start a waiting one
            ticket.is_aborted = True
            if ticket.wire_id is not None:
                self._connection.abort(ticket.wire_id, ABORTED)
            elif not ticket.has_ended:
                ticket.end(ABORTED)

    def _send(self) -> None:
        while self._backlog and len(self._open) < self._window:
            ticket = heapq.heappop(self._backlog)
            if ticket.is_unwanted:
                self._abort([ticket])
            elif ticket.request:
                self._open.add(ticket)
                ticket.wire_id = self._connection.request(*ticket.request, ticket, ticket.headers)

    def _settle(self, ticket: Ticket, error: Error | None) -> None:
        self._open.remove(ticket)
        ticket.wire_id = None
        if error and error.status == 429 and ticket.request:
            heapq.heappush(self._backlog, ticket)
            self._narrow()
            return
        ticket.request = None
        ticket.end(error)
        if self._backlog:
            self._loop.call_soon(self._send)  # later, as the next in the backlog may be about to be aborted

    def _narrow(self) -> None:
        """The engine is full: send one request for each that ends, and try for more now and then."""
        if self._window == self._max_open:
            self._loop.call_later(_RETRY_SECONDS, self._widen)
        self._window = min(self._window, len(self._open))

    def _widen(self) -> None:
        self._window = min(self._max_open, self._window + self._window // 4 + 1)
        if self._window < self._max_open:
            self._loop.call_later(_RETRY_SECONDS, self._widen)
        self._send()

    def _lose_all(self, reason: str) -> None:
        error = Error(503, reason)
        backlog, self._backlog = self._backlog, []
        for ticket in backlog:
            if not ticket.has_ended:
                ticket.end(error)
        self._connection.fail_open(error)

    def _stop(self) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._lose_all(self.failure or "")
            self._connection.close()
            self._loop.call_soon(self._loop.stop)

    def _wake_soon(self, future: asyncio.Future[None]) -> None:
        """Waking another thread's loop takes a system call, so it is done once for a step's many streams."""
        if not self._to_wake:
            self._loop.call_soon(self._wake)
        self._to_wake[future.get_loop()].append(future)

    def _wake(self) -> None:
        while self._to_wake:
            loop, futures = self._to_wake.popitem()
            with suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
