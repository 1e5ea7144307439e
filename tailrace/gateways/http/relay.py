"""Carries a response from the router to an HTTP client, as the bytes that the worker wrote."""

import asyncio

from tailrace.gateways.http.direct import DirectStream
from tailrace.gateways.http.replies import Receive, Send, send_body, send_error, send_whole
from tailrace.ipc.api_errors import ErrorShape
from tailrace.ipc.client import Error

_TICK_SECONDS = 1.0
_KEEP_ALIVE_TICKS = 2
_EVENT_STREAM = "text/event-stream"
_FIRST_BYTES = 1024  # of a stream, kept in case an error has to name the response that it ends


class Relay:
    """Writes responses to their clients, and keeps quiet event streams alive."""

    def __init__(self) -> None:
        self._event_streams: set[DirectStream] = set()

    async def keep_alive(self) -> None:
        """Wakes quiet event streams to write a comment, so that proxies and clients see that they are not dead."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.tick()

    def tick(self) -> None:
        for stream in self._event_streams:
            stream.num_quiet_ticks += 1
            if stream.num_quiet_ticks >= _KEEP_ALIVE_TICKS:
                stream.wake()

    async def carry(self, stream: DirectStream, errors: ErrorShape, receive: Receive, send: Send) -> None:
        hung_up = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        hung_up.add_done_callback(lambda _: stream.abort())
        try:
            data = await stream.read()
            if stream.content_type is None:
                await send_error(send, stream.error or Error(500, "the request ended without a response"), errors)
            elif stream.has_ended and stream.error is None:
                await send_whole(send, 200, data, stream.content_type)
            else:
                await self._carry_stream(stream, stream.content_type, data, errors, send)
        finally:
            self._event_streams.discard(stream)
            hung_up.cancel()

    async def _carry_stream(
        self, stream: DirectStream, content_type: str, data: bytes, errors: ErrorShape, send: Send
    ) -> None:
        headers = [
            (b"content-type", content_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"transfer-encoding", b"chunked"),  # not left to uvicorn, since the stream frames its own chunks
        ]
        has_ended = stream.has_ended  # as of the last read: more can come during any send
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if content_type.startswith(_EVENT_STREAM):
            self._event_streams.add(stream)
        first, stream.latest = data[:_FIRST_BYTES], data or b"\n\n"
        while not has_ended:
            if not data and stream.num_quiet_ticks >= _KEEP_ALIVE_TICKS and stream.latest.endswith(b"\n\n"):
                data = b": keep-alive\n\n"
            if data:
                stream.is_flowing, stream.num_quiet_ticks = bool(first), 0
                await send_body(send, data, more_body=True)
            if data := await stream.read():
                first, stream.latest = first or data[:_FIRST_BYTES], data
            has_ended = stream.has_ended
        ending = _error_ending(stream.error, errors, content_type, first, stream.latest) if stream.error else b""
        # A format with no way to say "error" gets a connection that is cut, so that it never looks complete.
        await send_body(send, data + (ending or b""), more_body=ending is None)


def _error_ending(error: Error, shape: ErrorShape, content_type: str, first: bytes, latest: bytes) -> bytes | None:
    if error.data is not None:
        return error.data
    if content_type.startswith(_EVENT_STREAM):
        return shape.event(error, first, latest) if shape.event else b"data: %b\n\n" % shape.body(error)
    return shape.body(error) + b"\n" if content_type.startswith("application/jsonlines") else None
