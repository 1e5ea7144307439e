"""The table of routes. The HTTP gateway serves the paths in it, and the workers call their handlers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from tailrace.ipc.client import Error

_OPENAI_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class ErrorShape:
    """How an API spells an error that no formatter has written, such as a wrong key or a full queue."""

    body: Callable[[Error], bytes]  # JSON
    event: bytes = b"data: %b\n\n"  # that JSON as the last event of a stream


def _openai_error(error: Error) -> bytes:
    kind = _OPENAI_ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return msgspec.json.encode({"error": {"message": error.message, "type": kind, "param": None, "code": error.status}})


OPENAI_ERRORS = ErrorShape(_openai_error)


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"] | None  # None: it is not served over HTTP
    handler: str  # "module:function" under workers/protocols/. A worker imports it when it is first asked for.
    errors: ErrorShape = OPENAI_ERRORS
    headers: tuple[str, ...] = ("content-type", "x-request-id")  # the HTTP headers that reach the handler


ROUTES = {
    "/v1/chat/completions": Route("POST", "openai.chat:chat"),
    "/v1/completions": Route("POST", "openai.completions:completions"),
    "/v1/models": Route("GET", "openai.models:models"),
    "/tokenize": Route("POST", "openai.tokenize:tokenize"),
    "/detokenize": Route("POST", "openai.tokenize:detokenize"),
    "/invocations": Route("POST", "lmi.invocations:invocations"),
    "/": Route("POST", "lmi.invocations:text_generation"),
    "generate": Route(None, "native.generate:generate"),
    "_grpc/Generate": Route(None, "grpc.request:read_request"),
    "_grpc/GetModelInfo": Route(None, "grpc.model_info:describe_model"),
}
