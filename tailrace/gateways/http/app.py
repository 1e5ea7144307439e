"""The HTTP routes, as an ASGI application."""

import time
from contextlib import closing

import msgspec

from tailrace.connection import Connection
from tailrace.gateways.answers import MAX_HEADER_LENGTH, UNREPORTED, Answers, naming_headers
from tailrace.gateways.api_keys import ApiKeys
from tailrace.gateways.http import metrics
from tailrace.gateways.http.addressing import REQUEST_ID, address, no_route, passed_headers, shape_without_route
from tailrace.gateways.http.browsers import refuse_cross_site_form, refuse_host
from tailrace.gateways.http.cors import Cors
from tailrace.gateways.http.direct import DirectStream, Peer
from tailrace.gateways.http.operator import Operator
from tailrace.gateways.http.operator_routes import MAX_BODY_BYTES, answer_operator, is_operator_path
from tailrace.gateways.http.relay import Relay
from tailrace.gateways.http.replies import Message, Receive, Send, send_error, send_whole, with_headers
from tailrace.gateways.transit import Holding, Transit
from tailrace.ipc.api_errors import OPENAI_ERRORS
from tailrace.ipc.client import Error
from tailrace.ipc.probes import PROBES, answer_probe
from tailrace.ipc.routes import ROUTES
from tailrace.ipc.settings import Settings

_HTTP_ROUTES = {name: route for name, route in ROUTES.items() if route.method is not None}
_HUNG_UP = Error(499, "the client hung up before its body had arrived")


class App:
    """Answers probes, status and metrics itself, and passes the routes of `tailrace.ipc.routes` to the router."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        operator: Operator | None = None,
        answers: Answers = UNREPORTED,
    ) -> None:
        self.relay = Relay()
        self._settings = settings
        self._connection = connection
        self._transit = Transit(settings)
        self._keys = ApiKeys(settings.api_key)
        self._cors = Cors(settings)
        self._operator = operator
        self._answers = answers

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        if REQUEST_ID in headers:
            send = with_headers(send, {REQUEST_ID: headers[REQUEST_ID][:MAX_HEADER_LENGTH]})
        send = with_headers(send, self._cors.response_headers(headers))
        name, model = address(path, scope["query_string"], headers)
        route = _HTTP_ROUTES.get(name)
        errors = shape_without_route(name, headers) if route is None else route.errors
        refusal = None
        try:
            if (granted := self._cors.preflight(scope["method"], headers)) is not None:
                refusal = await _answer_preflight(send, refuse_host(headers, self._settings.allowed_hosts) or granted)
            elif path in PROBES:
                await send_whole(send, *answer_probe(path, await self._connection.health()))
            elif refusal := refuse_host(headers, self._settings.allowed_hosts) or self._refuse_sender(scope, headers):
                pass
            elif path == "/status":
                await send_whole(send, 200, msgspec.json.encode(await self._connection.status()))
            elif path == "/metrics":
                text = metrics.render(await self._connection.status(), self._settings.model_names[0])
                await send_whole(send, 200, text, metrics.CONTENT_TYPE)
            elif route is not None:
                passed = passed_headers(route, headers, scope["query_string"], model)
                if self._settings.otlp_traces_endpoint:
                    passed |= naming_headers(headers)
                refusal = await self._pass_on(name, passed, scope, receive, send)
            elif self._operator and is_operator_path(path):
                await self._answer_operator(self._operator, scope, receive, send)
            else:
                refusal = no_route(name)
        except ConnectionError as error:
            await send_error(send, Error(503, str(error)), errors)
        if refusal:
            self._answers.report(name, headers, refusal)
            await send_error(send, refusal, errors)

    def _refuse_sender(self, scope: Message, headers: dict[bytes, bytes]) -> Error | None:
        if not self._settings.api_key:
            is_invited = self._cors.allows(scope["method"], headers)
            return None if is_invited else refuse_cross_site_form(scope["method"], headers)
        # Anthropic's clients send the key as x-api-key, and may send a token meant for a proxy beside it.
        given = (headers.get(b"authorization", b""), b"bearer " + headers.get(b"x-api-key", b""))
        return None if any(map(self._keys.admit, given)) else Error(401, "the API key is missing or wrong")

    async def _answer_operator(self, operator: Operator, scope: Message, receive: Receive, send: Send) -> None:
        with closing(Holding(self._transit, _peer(scope).transport.abort)) as holding:
            body = await _read_body(scope, receive, MAX_BODY_BYTES, holding)
        began = time.monotonic()
        answer = body if isinstance(body, Error) else await answer_operator(scope, bytes(body), operator)
        error = answer if isinstance(answer, Error) else None
        self._answers.report(scope["path"], dict(scope["headers"]), error, time.monotonic() - began)
        if isinstance(answer, Error):
            await send_error(send, answer, OPENAI_ERRORS)
        else:
            await send_whole(send, 200, *answer)

    async def _pass_on(
        self, name: str, passed: dict[str, str], scope: Message, receive: Receive, send: Send
    ) -> Error | None:
        """Returns the refusal of a request that was not passed on."""
        route, method, limit = _HTTP_ROUTES[name], scope["method"], self._settings.max_request_bytes
        headers = dict(scope["headers"])
        declared_length = int(headers.get(b"content-length", 0))
        if method != route.method:
            error = Error(405, f"{name} takes {route.method}, not {method}")
        elif headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            error = Error(415, "a body with a Content-Encoding is not supported: send it uncompressed")
        elif too_long := [header for header, value in passed.items() if len(value) > MAX_HEADER_LENGTH]:
            error = Error(431, f"the {too_long[0]} is longer than {MAX_HEADER_LENGTH} characters")
        elif declared_length > limit:
            error = _too_large(limit)
        else:
            with closing(Holding(self._transit, _peer(scope).transport.abort)) as holding:
                body = await _read_body(scope, receive, limit, holding)
                if not isinstance(body, Error):
                    sent, unread = body if method == "POST" else {}, self._settings.max_unread_bytes
                    stream = DirectStream(_peer(scope), self._connection, name, sent, passed, unread, holding)
                    del body, sent  # it has been sent, and would otherwise be held for as long as the response lasts
                    holding.hold(0)
                    await self.relay.carry(stream, route.errors, receive, send)
                    return None
            error = body
        return error


async def _answer_preflight(send: Send, granted: dict[bytes, bytes] | Error) -> Error | None:
    if isinstance(granted, Error):
        return granted
    await send_whole(with_headers(send, granted), 200, b"", "text/plain")
    return None


def _peer(scope: Message) -> Peer:
    peer: Peer = scope["extensions"]["tailrace"]
    return peer


def _too_large(limit: int) -> Error:
    return Error(413, f"the body is larger than {limit} bytes")


async def _read_body(scope: Message, receive: Receive, limit: int, holding: Holding) -> bytearray | Error:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            refusal: Error = scope["extensions"].get("refusal", _HUNG_UP)  # which the connection has answered with
            return refusal
        body += message["body"]
        if len(body) > limit:
            return _too_large(limit)
        if not message.get("more_body"):
            return body
        if not holding.hold(len(body)):
            return Error(429, "too many large bodies and responses are on their way: see --max-request-memory")
