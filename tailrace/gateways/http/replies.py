"""The gateway's own small answers, and errors."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tailrace.ipc.api_errors import ErrorShape
from tailrace.ipc.client import Error

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_EXTRA_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


async def send_whole(send: Send, status: int, body: bytes, content_type: str = "application/json") -> None:
    headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers + _EXTRA_HEADERS.get(status, [])})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: Error, shape: ErrorShape) -> None:
    await send_whole(send, error.status, error.data or shape.body(error))


def with_header(send: Send, name: bytes, value: bytes) -> Send:
    def send_with_header(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            message["headers"].append((name, value))
        return send(message)

    return send_with_header
