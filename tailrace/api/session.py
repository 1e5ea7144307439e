"""A connection to an engine that any thread may use. One thread of its own does all the talking.

Every request that is submitted ends exactly once. Those that the engine has no room for wait here, in order.
"""

import asyncio
import heapq
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw

from tailrace.api.inbox import Inbox
from tailrace.api.watch import WatchedConnection
from tailrace.errors import EngineError
from tailrace.ipc.client import Error
from tailrace.ipc.codec import encode
from tailrace.ipc.control import Address

_RETRY_SECONDS = 0.25
ABORTED = Error(499, "the request was aborted")


class Ticket(Inbox):
    """One submitted request: the caller reads its chunks from here, and the connection delivers them here."""

    def __init__(self, session: "Session", number: int, route: str, body: Raw) -> None:
        super().__init__(session._wake_soon)
        self.number = number
        self.request: tuple[str, Raw] | None = route, body  # kept until it is admitted
        self.wire_id: int | None = None  # while it is sent
        self._session = session

    def __lt__(self, other: "Ticket") -> bool:
        return self.number < other.number

    def abort(self) -> None:
        if not self.has_ended:
            self._session._post(self._session._abort, self)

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
        self._num_open = 0
        self._numbers = itertools.count(1)
        self._backlog: list[Ticket] = []  # a heap
        self._to_wake: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        self._orders: list[tuple[Callable[[Ticket], None], Ticket]] = []
        self._lock = threading.RLock()  # over `failure` and `_orders`; a finalizer may run while it is held
        self._pid = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="tailrace", daemon=True)
        self._thread.start()
        try:
            self._connection = asyncio.run_coroutine_threadsafe(self._connect(address), self._loop).result()
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def next_number(self) -> int:
        return next(self._numbers)

    def submit(self, route: str, body: object, number: int | None = None) -> Ticket:
        """`body` is a map, or JSON as bytes."""
        if os.getpid() != self._pid:
            raise EngineError("this engine belongs to the process that this one was forked from; make a new Client")
        ticket = Ticket(self, number or self.next_number(), route, Raw(encode(body)))
        if not self._post(self._enqueue, ticket):
            raise EngineError(self.failure)
        return ticket

    def ask(self, route: str, body: object) -> bytes:
        return b"".join(self.submit(route, body))

    def check(self) -> None:
        """Raises `EngineError` unless an engine answers."""
        try:
            asyncio.run_coroutine_threadsafe(self._connection.health(), self._loop).result()
        except ConnectionError:
            raise EngineError(self._connection.silence()) from None

    def close(self, reason: str) -> None:
        """Open requests end with this error."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self.failure is None:
                self.failure = reason
                self._loop.call_soon_threadsafe(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, action: Callable[[Ticket], None], ticket: Ticket) -> bool:
        with self._lock:
            if self.failure is None:
                self._orders.append((action, ticket))
                if len(self._orders) == 1:
                    self._loop.call_soon_threadsafe(self._take_orders)
            return self.failure is None

    # The rest runs on the session's thread.

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _connect(self, address: Address) -> WatchedConnection:
        return WatchedConnection(address, self._lose_all)

    def _take_orders(self) -> None:
        with self._lock:
            orders, self._orders = self._orders, []
        for action, ticket in orders:
            action(ticket)
        self._send()

    def _enqueue(self, ticket: Ticket) -> None:
        heapq.heappush(self._backlog, ticket)

    def _abort(self, ticket: Ticket) -> None:
        if ticket.wire_id is not None:
            self._connection.abort(ticket.wire_id, ABORTED)
        elif not ticket.has_ended:
            ticket.end(ABORTED)

    def _send(self) -> None:
        while self._backlog and self._num_open < self._window:
            ticket = heapq.heappop(self._backlog)
            if ticket.request and not ticket.has_ended:
                self._num_open += 1
                ticket.wire_id = self._connection.request(*ticket.request, ticket)

    def _settle(self, ticket: Ticket, error: Error | None) -> None:
        self._num_open -= 1
        ticket.wire_id = None
        if error and error.status == 429 and ticket.request:
            self._enqueue(ticket)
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
        self._window = min(self._window, self._num_open)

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
