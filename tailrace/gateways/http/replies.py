"""The gateway's own small answers, and errors in OpenAI's shape."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from tailrace.ipc.client import Error

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_EXTRA_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


async def send_whole(send: Send, status: int, body: bytes, content_type: str = "application/json") -> None:
    headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers + _EXTRA_HEADERS.get(status, [])})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: Error) -> None:
    await send_whole(send, error.status, error.data or error_json(error))


def with_header(send: Send, name: bytes, value: bytes) -> Send:
    def send_with_header(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            message["headers"].append((name, value))
        return send(message)

    return send_with_header


def error_json(error: Error) -> bytes:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return msgspec.json.encode({"error": {"message": error.message, "type": kind, "param": None, "code": error.status}})
