"""Makes exactly one record of each request, in the router, since that is where each request ends exactly once.

If the operator asked for every request, the schedulers and workers report their figures, and a record waits for the
final report on each event log that its request has had, or for that scheduler's death. Otherwise nothing is kept or
reported, and only a failure makes a record, of what the router knows by itself.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.client import responses
from typing import Protocol

from tailrace.ipc.api_errors import is_overflow
from tailrace.ipc.client import Answered, Error
from tailrace.ipc.pool import Assign, Summary
from tailrace.ipc.replicas import LogReport
from tailrace.ipc.routes import ROUTES
from tailrace.ipc.settings import Settings
from tailrace.workers.router.request_log.lines import Lines
from tailrace.workers.router.request_log.record import RequestRecord

_MAX_CHARACTERS = 256  # of what a client chooses: its route and its own id


class Tracer(Protocol):
    """Makes a span of each finished request."""

    def trace(self, record: RequestRecord, headers: Mapping[str, str], age_seconds: float) -> str:
        """Of a request that arrived so long ago. Returns the id of the trace."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Followed:
    """A request whose figures are being gathered."""

    arrived_at: float
    headers: Mapping[str, str]
    summary: Summary | None = None
    replica: int | None = None
    num_placements: int = 0
    awaited: set[int] = field(default_factory=set)  # logs whose final report has not come
    reports: dict[int, LogReport] = field(default_factory=dict)  # the latest on each log
    first_token_at: float | None = None
    record: RequestRecord | None = None  # once it has ended

    def fill_in(self, record: RequestRecord) -> None:
        reports = [self.reports[log_id] for log_id in sorted(self.reports)]
        record.replica = self.replica
        if reports := [report for report in reports if report.prompt_tokens]:
            waits = [report.queue_seconds for report in reports if report.queue_seconds is not None]
            record.queue_seconds = sum(waits) if waits else None
            record.prefill_seconds = next((r.prefill_seconds for r in reports if r.prefill_seconds is not None), None)
            record.prompt_tokens = reports[-1].prompt_tokens
            record.cached_tokens = max(report.cached_tokens for report in reports)
            record.generated_tokens = reports[-1].generated_tokens
            record.preemptions = sum(report.preemptions for report in reports)
        if self.first_token_at is not None:  # a short request's end can overtake the news of its first token
            record.first_token_seconds = min(self.first_token_at - self.arrived_at, record.total_seconds)
        if self.summary is not None:
            record.id = self.summary.response_id
            if self.summary.generated_tokens is not None:
                record.generated_tokens = self.summary.generated_tokens


class RequestLog:
    """Is told of each request's admission, placements and end, and of each refusal."""

    def __init__(self, settings: Settings, tracer: Tracer | None = None, clock: Callable[[], float] = time.monotonic):
        self.failures: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by route and status
        self._clock = clock
        self._follows_all = settings.reports_requests
        self._tracer = tracer
        self._lines = Lines(logs_all=settings.enable_log_requests)
        self._followed: dict[int, _Followed] = {}  # by the request's id, until it ends
        self._by_log: dict[int, tuple[int, _Followed]] = {}  # each with its replica, until its final report

    @property
    def awaits_reports(self) -> bool:
        return bool(self._by_log)

    def refused(self, route: str, headers: Mapping[str, str], error: Error) -> None:
        self._publish(_record(route, headers, error.status, error.message), headers, self._clock())

    def answered_by_gateway(self, answered: Answered) -> None:
        record = _record(answered.route, answered.headers, answered.status, answered.reason)
        record.total_seconds = answered.seconds
        self._publish(record, answered.headers, self._clock() - answered.seconds)

    def admitted(self, assign: Assign) -> float:
        """Returns the time, which `ended` is to be given."""
        now = self._clock()
        if self._follows_all:
            self._followed[assign.request_id] = _Followed(now, assign.headers)
        return now

    def placed(self, assign: Assign) -> None:
        if (followed := self._followed.get(assign.request_id)) and (placement := assign.placement):
            followed.replica = placement.replica
            followed.num_placements += 1
            followed.awaited.add(placement.log_id)
            self._by_log[placement.log_id] = placement.replica, followed

    def from_worker(self, summary: Summary) -> None:
        if followed := self._followed.get(summary.request_id):
            followed.summary = summary

    def from_scheduler(self, report: LogReport) -> None:
        if report.log_id in self._by_log:
            _, followed = self._by_log[report.log_id]
            followed.reports[report.log_id] = report
            if report.is_final:
                self._stop_awaiting(report.log_id)
            elif followed.first_token_at is None:
                followed.first_token_at = self._clock()

    def lose_scheduler(self, replica: int) -> None:
        for log_id in [log_id for log_id, (index, _) in self._by_log.items() if index == replica]:
            self._stop_awaiting(log_id)

    def ended(self, assign: Assign, arrived_at: float, error: Error | None, *, by_worker: bool) -> None:
        followed = self._followed.pop(assign.request_id, None)
        if followed is None and error is None:
            return
        reason = None if error is None else _without_quotes(error) if by_worker else error.message
        record = _record(assign.route, assign.headers, error.status if error else 200, reason)
        record.id, record.total_seconds = assign.key, self._clock() - arrived_at
        if followed is None:
            record.replica = assign.placement.replica if assign.placement else None
            self._publish(record, assign.headers, arrived_at)
            return
        record.moves = assign.epoch + max(0, followed.num_placements - 1)
        followed.record = record
        self._publish_if_complete(followed)

    def tick(self) -> None:
        self._lines.tick(self._clock())

    def close(self) -> None:
        """The engine has stopped, so no more reports will come."""
        for log_id in list(self._by_log):
            self._stop_awaiting(log_id)
        self._lines.end_period()
        if self._tracer is not None:
            self._tracer.close()

    def _stop_awaiting(self, log_id: int) -> None:
        _, followed = self._by_log.pop(log_id)
        followed.awaited.remove(log_id)
        self._publish_if_complete(followed)

    def _publish_if_complete(self, followed: _Followed) -> None:
        if followed.record is not None and not followed.awaited:
            followed.fill_in(followed.record)
            self._publish(followed.record, followed.headers, followed.arrived_at)

    def _publish(self, record: RequestRecord, headers: Mapping[str, str], arrived_at: float) -> None:
        now = self._clock()
        if record.has_failed:  # a client can make up routes without end, and each label takes memory for ever
            self.failures[record.route if record.route in ROUTES else "other"][str(record.status)] += 1
        if self._tracer is not None:
            record.trace_id = self._tracer.trace(record, headers, now - arrived_at)
        self._lines.write(record, now)


def _record(route: str, headers: Mapping[str, str], status: int, reason: str | None) -> RequestRecord:
    own_id = headers.get("x-request-id", "")[:_MAX_CHARACTERS] or None
    return RequestRecord(route=route[:_MAX_CHARACTERS], x_request_id=own_id, status=status, reason=reason)


def _without_quotes(error: Error) -> str | None:
    """A worker has read the body, and its message may quote that: a value, a schema, or what a plugin raised."""
    return "the prompt is too long for the context" if is_overflow(error) else responses.get(error.status)
