"""Messages between the router and each replica's scheduler.

A scheduler knows a request by the id of its event log. The router gives a new one, higher than any before, each time
that it places the request on a replica; so what an earlier scheduler still says of it finds no reader.
"""

from msgspec import Struct

from tailrace.ipc.commands import SchedulerCommand, SchedulerResult


class _Message(Struct, tag=True):
    pass


class ReplicaState(_Message):
    """Scheduler -> router: first, and again whenever its ranks come or go."""

    replica: int
    incarnation: int  # that the scheduler began with
    max_model_len: int | None = None  # that its ranks have room for; None while it has none
    # Logs that must wait for its new ranks: they may have crashed the old ones, or no other replica has their adapter.
    pinned: list[int] = []
    in_crashed_step: list[int] = []  # logs of the requests that the last ranks were running when they crashed


class Ledger(_Message):
    """Router -> scheduler: the ids of the logs admitted and ended since the last such message. Only this frees one."""

    admitted: list[int] = []
    released: list[int] = []
    moved: list[int] = []  # released too, but their requests go on at another replica
    completed: list[int] = []  # released too, with their answers whole: a choice that still runs has met a stop string


class LogReport(Struct, array_like=True):
    """A request's figures at one scheduler: at its first token, and finally when it finishes or is released."""

    log_id: int
    is_final: bool
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    prompt_tokens: int = 0  # 0: it was never submitted
    cached_tokens: int = 0
    generated_tokens: int | None = None  # in a final report, with those that it brought from another replica
    preemptions: int = 0


class Reports(_Message):
    """Scheduler -> router, one a step at most, if `Settings.reports_requests`."""

    reports: list[LogReport]


ToScheduler = Ledger | SchedulerCommand
FromScheduler = ReplicaState | Reports | SchedulerResult
