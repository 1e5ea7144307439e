"""What a worker has to say, gathered into one message a step."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context

from tailrace.ipc.client import End, Error, Head
from tailrace.ipc.pool import Claim, Load, Output, Placement, RoutingInfo, Summary

# The load is reported this often even with no output to send, as when no open response streams.
_LOAD_SECONDS = 0.1


class Outbox:
    """Holds output for the router until `flush`. Messages for a scheduler go at once."""

    def __init__(
        self,
        to_router: Callable[[object], None],
        to_scheduler: Callable[[Placement, object], None],
        beat: Callable[[], object] = lambda: None,
    ) -> None:
        self.to_scheduler = to_scheduler
        # The heartbeat. It is also sent between calls of a user's code: a worker that takes a long stream over makes
        # many slow calls in a row, and the launcher would take it for hung.
        self.beat = beat
        self.count_open: Callable[[], int] = lambda: 0
        self._to_router = to_router
        self._is_flush_due = False
        self._output = _empty()
        self._num_open = 0
        self._sent_at = 0.0
        self._lag_seconds = 0.0

    def head(self, request_id: int, content_type: str) -> None:
        self._output.heads.append(Head(request_id, content_type))

    def data(self, request_id: int, num_events: int, data: bytes) -> None:
        output = self._output
        output.ids.append(request_id)
        output.num_events.append(num_events)
        output.data.append(data)

    def columns(self) -> tuple[list[int], list[int], list[bytes]]:
        """The three lists that `data` appends to, for a loop that does so itself. They last until the next `flush`."""
        return self._output.ids, self._output.num_events, self._output.data

    def end(self, request_id: int, error: Error | None = None) -> None:
        self._output.ends.append(End(request_id, error))

    def prepared(self, request_id: int) -> None:
        self._output.prepared.append(request_id)

    def claim(self, claim: Claim) -> None:
        self._output.claims.append(claim)
        self.flush_soon()

    def ask_for_placement(self, routing: RoutingInfo) -> None:
        self._output.to_place.append(routing)

    def summary(self, summary: Summary) -> None:
        """It goes with the next news, at the latest with its request's end."""
        self._output.summaries.append(summary)

    def note_step(self, sent_at: float) -> None:
        self._lag_seconds = max(0.0, time.time() - sent_at)

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self.flush, context=Context())  # nobody is to be blamed for it

    def flush(self) -> None:
        self._is_flush_due = False
        now, num_open = time.monotonic(), self.count_open()
        output = self._output
        has_news = output.ids or output.ends or output.prepared or output.claims or output.to_place
        if has_news or num_open != self._num_open or now > self._sent_at + _LOAD_SECONDS:
            self._num_open, self._sent_at = num_open, now
            self._output.load = Load(num_open, self._lag_seconds if num_open else 0.0, time.process_time())
            self._to_router(self._output)
            self._output = _empty()


def _empty() -> Output:
    return Output([], [], [], [], [])
