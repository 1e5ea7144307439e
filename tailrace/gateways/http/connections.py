"""What one TCP connection may cost: the size of a head, and how long the gateway waits for its client.

Time is counted in ticks of a second, so that no request pays for a timer, and a gateway that was suspended or busy
does not take its clients for slow.
"""

import asyncio
import resource
from collections import deque
from collections.abc import Iterator
from http import HTTPStatus
from itertools import chain
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tailrace.gateways.answers import UNREPORTED, Answers
from tailrace.gateways.http.direct import Peer
from tailrace.gateways.http.protocol import DecliningUpgrades
from tailrace.ipc.api_errors import OPENAI_ERRORS
from tailrace.ipc.client import Error

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_PIPELINED = 64
IDLE_SECONDS = 75  # longer than clients and load balancers keep their connections, so that they close first
PATIENCE_SECONDS = 60  # for a whole head, for a body that falls behind, and for a reader that takes nothing
BODY_BYTES_PER_SECOND = 4096
LINGER_SECONDS = 2  # in place of IDLE_SECONDS, once the port has closed

_MAX_WITHOUT_REQUEST = 8192
_SPARE_DESCRIPTORS = 64  # for the gateway's own sockets, and for connections that are accepted in one burst
_HEAD_TOO_LARGE = Error(431, f"the request's head has more than {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers")
_HEAD_TOO_SLOW = Error(408, f"the request's head took more than {PATIENCE_SECONDS} s to arrive")
_BODY_TOO_SLOW = Error(
    408, f"the body fell {PATIENCE_SECONDS} s behind a rate of {BODY_BYTES_PER_SECOND} bytes a second"
)


class Connections:
    """A gateway's open connections."""

    def __init__(self, answers: Answers = UNREPORTED) -> None:
        self.answers = answers
        self.is_winding_down = False
        self._all: set[GuardedConnection] = set()
        self._without_request: dict[GuardedConnection, None] = {}  # the one that has waited longest is first
        self._capacity = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS

    def __iter__(self) -> Iterator["GuardedConnection"]:
        return iter(list(self._all))

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            for connection in self:
                connection.tick()

    async def drain(self) -> None:
        """Waits for the responses that are under way now, and not for the refusals of later requests."""
        responding = list(self)
        while responding := [each for each in responding if each in self._all and each.is_responding]:
            await asyncio.sleep(0.02)

    async def wind_down(self) -> None:
        """Waits until all have closed: each after its next response, which says so, or when it has stayed idle.

        To close an idle one at once would lose the request that a busy proxy is just sending on it.
        """
        self.is_winding_down = True
        await asyncio.sleep(0.02)  # one that has just been accepted is added on a later turn of the loop
        while self._all:
            await asyncio.sleep(0.02)

    def add(self, connection: "GuardedConnection") -> None:
        """When there is no room, it takes the place of the one that has been without a request for longest."""
        is_full = len(self._all) >= self._capacity or len(self._without_request) >= _MAX_WITHOUT_REQUEST
        if is_full and (oldest := next(iter(self._without_request), None)):
            self.remove(oldest)
            oldest.transport.close()
        self._all.add(connection)
        self.mark_idle(connection)

    def remove(self, connection: "GuardedConnection") -> None:
        self._all.discard(connection)
        self.mark_busy(connection)

    def mark_idle(self, connection: "GuardedConnection") -> None:
        self._without_request[connection] = None

    def mark_busy(self, connection: "GuardedConnection") -> None:
        self._without_request.pop(connection, None)


class GuardedConnection(DecliningUpgrades):
    """uvicorn's protocol, which by itself takes a head of any size and waits for a client for ever."""

    def __init__(self, connections: Connections, **named: Any) -> None:
        super().__init__(**named)
        self._connections = connections
        self._cycles: deque[RequestResponseCycle] = deque()  # the requests whose responses are not complete
        self._num_head_bytes = 0  # received since the last head or piece of a body; trailers are a head too
        self._if_late: Error | None = None  # None: between requests
        self._seconds_left: float = IDLE_SECONDS
        self._num_unsent_bytes = self._num_stalled_ticks = 0

    @property
    def is_responding(self) -> bool:
        """A request has arrived whole, and some of its response is not yet with the kernel."""
        has_request = bool(self._cycles) and not self._cycles[0].more_body
        return has_request or self.transport.get_write_buffer_size() > 0

    def tick(self) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        is_stalled = 0 < self._num_unsent_bytes <= num_unsent
        self._num_unsent_bytes, self._num_stalled_ticks = num_unsent, self._num_stalled_ticks + 1 if is_stalled else 0
        if self._num_stalled_ticks >= PATIENCE_SECONDS:
            self.transport.abort()  # `close` would wait for the client to take the rest
        elif not self.is_responding and not self.flow.read_paused:
            if self._connections.is_winding_down and self._if_late is None:
                self._seconds_left = min(self._seconds_left, LINGER_SECONDS)
            self._seconds_left -= 1
            if self._seconds_left <= 0:
                self._refuse(self._if_late)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self._abandon_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self._refuse(_HEAD_TOO_LARGE)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._if_late, self._seconds_left = _HEAD_TOO_SLOW, PATIENCE_SECONDS

    def on_request_head(self) -> None:
        if len(self.headers) > MAX_HEADERS or sum(map(len, chain([self.url], *self.headers))) > MAX_HEAD_BYTES:
            self._refuse(_HEAD_TOO_LARGE)
        elif len(self._cycles) >= MAX_PIPELINED:
            self._refuse(Error(429, f"more than {MAX_PIPELINED} requests are pipelined on one connection"))
        elif not self.transport.is_closing():  # else it has come in the same read as one that was refused
            self.scope["extensions"] = {"tailrace": Peer(self.transport, self.flow)}  # type: ignore[dict-item]
            super().on_request_head()
            if self._connections.is_winding_down:
                self.cycle.keep_alive = False
            self._cycles.append(self.cycle)
            self._connections.mark_busy(self)
            self._num_head_bytes, self._if_late, self._seconds_left = 0, _BODY_TOO_SLOW, PATIENCE_SECONDS

    def on_body(self, body: bytes) -> None:
        if not self.transport.is_closing():
            super().on_body(body)
            self._num_head_bytes = 0
            self._seconds_left = min(self._seconds_left + len(body) / BODY_BYTES_PER_SECOND, PATIENCE_SECONDS)

    def on_request_complete(self) -> None:
        if not self.transport.is_closing():
            super().on_request_complete()
            self._num_head_bytes, self._if_late, self._seconds_left = 0, None, IDLE_SECONDS

    def on_response_complete(self) -> None:
        if self._cycles:
            self._cycles.popleft()
        if not self._cycles and not self.transport.is_closing():
            self._connections.mark_idle(self)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(Error(400, "the request is not valid HTTP"))

    def _refuse(self, error: Error | None) -> None:
        """Closes the connection, with an answer unless that would be taken for the answer to another request."""
        is_answered = self._if_late is _BODY_TOO_SLOW and self.cycle.response_started
        if error and not is_answered and not self.is_responding and not self.transport.is_closing():
            body, phrase = OPENAI_ERRORS.body(error), HTTPStatus(error.status).phrase.encode()
            head = (
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head % (error.status, phrase, len(body)) + body)
            if self._if_late is _BODY_TOO_SLOW:  # the app has this request, and reports it under its route and id
                self.cycle.scope["extensions"]["refusal"] = error  # type: ignore[assignment]
            else:
                self._connections.answers.report("", {}, error)
        self._abandon_requests()
        self.transport.close()

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last of several pipelined requests that its client has gone."""
        while self._cycles:
            cycle = self._cycles.popleft()
            cycle.disconnected = True
            cycle.message_event.set()
