"""The limit on a request's wait before it first runs, `--max-queue-time`."""

from collections import OrderedDict
from collections.abc import Callable

from tailrace.engine.scheduler.sequence import Request
from tailrace.ipc.generation import Failure
from tailrace.ipc.priority import is_background, waited_too_long


class QueueLimit:
    """A request that is watched gets its `Started` only when it runs, so that its refusal can still be a status."""

    def __init__(self, seconds: float | None, fail: Callable[[Request, Failure], None]) -> None:
        self._seconds, self._fail = seconds, fail
        self._watched: OrderedDict[Request, None] = OrderedDict()  # in the order of their arrival

    def __contains__(self, request: Request) -> bool:
        return request in self._watched

    def watch(self, request: Request) -> None:
        """Work in the background is there to wait."""
        if self._seconds is not None and not request.log and not is_background(request.priority):
            self._watched[request] = None

    def drop(self, request: Request) -> None:
        self._watched.pop(request, None)

    def expire(self, now: float) -> None:
        while self._seconds is not None and (request := next(iter(self._watched), None)):
            if not request.log and now - request.arrived_at <= self._seconds:
                return
            self.drop(request)
            if not request.log:
                self._fail(request, Failure(429, waited_too_long(self._seconds)))
