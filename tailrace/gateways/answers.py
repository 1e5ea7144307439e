"""What a gateway answers by itself never reaches the router as a request, so the router is told of it for its log."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tailrace.ipc.client import Answered, Error

# Of a header that is passed on. The router holds it while the request is open, but budgets only for bodies.
MAX_HEADER_LENGTH = 1024
_NAMING_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")


@dataclass(frozen=True)
class Answers:
    """Reports a gateway's own refusals, and its answers to the operator, to the router."""

    to_router: Callable[[Answered], object]
    key: bytes  # the operator's, without which any ZeroMQ client could write lines into the log

    def report(self, route: str, headers: Mapping[bytes, bytes], error: Error | None, seconds: float = 0.0) -> None:
        status, reason = (error.status, error.message) if error else (200, None)
        self.to_router(Answered(self.key, route[:MAX_HEADER_LENGTH], status, reason, naming_headers(headers), seconds))


UNREPORTED = Answers(lambda answered: None, b"")


def naming_headers(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """Those that name a request in the log and in its caller's trace. One that is too long is left out."""
    values = ((name, headers.get(name, b"")) for name in _NAMING_HEADERS)
    return {name.decode(): value.decode("latin-1") for name, value in values if 0 < len(value) <= MAX_HEADER_LENGTH}
