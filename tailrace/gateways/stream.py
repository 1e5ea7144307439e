"""One request's chunks, between the router and a connection that may be slower."""

import asyncio

from tailrace.connection import Connection
from tailrace.gateways.transit import Holding
from tailrace.ipc.budget import ALLOWANCE_BYTES
from tailrace.ipc.client import Error


class Stream:
    """Holds at most `max_unread_bytes`, and one burst more, for a reader that is away; past that the request ends.

    What it holds, and what was last read from it, are counted in `holding`.
    """

    def __init__(
        self,
        connection: Connection,
        route: str,
        body: object,
        headers: dict[str, str],
        max_unread_bytes: int,
        holding: Holding | None = None,
    ) -> None:
        self.content_type: str | None = None  # set once the request is accepted
        self.has_ended = False
        self.error: Error | None = None
        self._connection = connection
        self._max_unread_bytes = max_unread_bytes
        self._holding = holding
        self._unread = bytearray()
        self._num_last_read = 0  # bytes, which the reader holds until it reads again
        self._new_future = asyncio.get_running_loop().create_future
        self._news: asyncio.Future[None] | None = None  # set while the reader waits and has not been woken
        self._is_awaited = False
        self._id = connection.request(route, body, self, headers)

    async def read(self) -> bytes:
        """All that has come since the last read, which is nothing if `wake`, the head or the end came first."""
        if self._num_last_read > ALLOWANCE_BYTES and self._holding is not None:
            self._holding.hold(len(self._unread))
        self._num_last_read = 0
        if not self._unread and not self.has_ended:
            self._news, self._is_awaited = self._new_future(), True
            try:
                await self._news
            finally:
                self._is_awaited = False
        data = bytes(self._unread)
        self._unread.clear()
        self._num_last_read = len(data)
        return data

    def wake(self) -> None:
        news, self._news = self._news, None
        if news is not None and not news.cancelled():
            news.set_result(None)

    def abort(self) -> None:
        self._connection.abort(self._id)

    def on_head(self, content_type: str) -> None:
        self.content_type = content_type
        self.wake()

    def on_data(self, data: bytes) -> None:
        if len(self._unread) > self._max_unread_bytes and not self._is_awaited:
            message = f"the client left more than {self._max_unread_bytes} bytes unread"
            self._connection.abort(self._id, Error(408, message))
        else:
            self._unread += data
            if len(self._unread) > ALLOWANCE_BYTES and self._holding is not None:
                self._holding.hold(len(self._unread) + self._num_last_read)
            if self._news is not None:  # a reader that is behind has been woken already
                self.wake()

    def on_end(self, error: Error | None) -> None:
        self.has_ended, self.error = True, error
        self.wake()
