"""The HTTP routes, as an ASGI application."""

import msgspec

from tailrace.connection import Connection
from tailrace.gateways.api_keys import ApiKeys
from tailrace.gateways.http import metrics
from tailrace.gateways.http.addressing import MAX_HEADER_LENGTH, METHODS, REQUEST_ID, address
from tailrace.gateways.http.relay import Relay
from tailrace.gateways.http.replies import Message, Receive, Send, send_error, send_whole, with_header
from tailrace.gateways.stream import Stream
from tailrace.ipc.client import Error, Health
from tailrace.ipc.settings import Settings

_ALIVE: tuple[Health, ...] = ("ready", "full", "recovering", "draining")
_PROBES: dict[str, tuple[Health, ...]] = {"/health": _ALIVE, "/ping": _ALIVE, "/ready": ("ready",)}


class App:
    def __init__(self, settings: Settings, connection: Connection) -> None:
        self.relay = Relay()
        self._settings = settings
        self._connection = connection
        self._keys = ApiKeys(settings.api_key)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        if REQUEST_ID in headers:
            send = with_header(send, REQUEST_ID, headers[REQUEST_ID][:MAX_HEADER_LENGTH])
        try:
            if path in _PROBES:
                health = await self._connection.health()
                await send_whole(send, 200 if health in _PROBES[path] else 503, b'{"status":"%b"}' % health.encode())
            elif not self._keys.admit(headers.get(b"authorization", b"")):
                await send_error(send, Error(401, "the API key is missing or wrong"))
            elif path == "/status":
                await send_whole(send, 200, msgspec.json.encode(await self._connection.status()))
            elif path == "/metrics":
                text = metrics.render(await self._connection.status(), self._settings.model_names[0])
                await send_whole(send, 200, text, metrics.CONTENT_TYPE)
            else:
                await self._pass_on(scope, headers, receive, send)
        except ConnectionError as error:
            await send_error(send, Error(503, str(error)))

    async def _pass_on(self, scope: Message, headers: dict[bytes, bytes], receive: Receive, send: Send) -> None:
        route, passed = address(scope["path"], scope["query_string"], headers)
        method, wanted, limit = scope["method"], METHODS.get(route), self._settings.max_request_bytes
        if wanted is None:
            await send_error(send, Error(404, f"there is no route {route[:100]}"))
        elif method != wanted:
            await send_error(send, Error(405, f"{route} takes {wanted}, not {method}"))
        elif too_long := [name for name, value in passed.items() if len(value) > MAX_HEADER_LENGTH]:
            await send_error(send, Error(431, f"the {too_long[0]} is longer than {MAX_HEADER_LENGTH} characters"))
        elif int(headers.get(b"content-length", 0)) > limit or (body := await _read_body(receive, limit)) is None:
            await send_error(send, Error(413, f"the body is larger than {limit} bytes"))
        else:
            unread = self._settings.max_unread_bytes
            stream = Stream(self._connection, route, body if method == "POST" else {}, passed, unread)
            del body
            await self.relay.carry(stream, receive, send)


async def _read_body(receive: Receive, limit: int) -> bytearray | None:
    """None if it is too large."""
    body = bytearray()
    while len(body) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionError("the client hung up")
        body += message["body"]
        if not message.get("more_body"):
            break
    return body if len(body) <= limit else None
