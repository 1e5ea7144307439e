"""Each request's event log, from its admission until the router releases it.

The router and the workers reach the scheduler over different connections, so a `Submit` can come before the news of
its admission, or after its release. Request ids only rise, which tells the two apart.
"""

from collections import defaultdict
from collections.abc import Iterator

from tailrace.engine.scheduler.sequence import Request
from tailrace.engine.scheduler.unsent import Unsent
from tailrace.ipc.event_log import Events, Submit


class EventLogs:
    """The table of requests, and the events that wait to be sent to each reader, which is a worker."""

    def __init__(self) -> None:
        self._requests: dict[int, Request | None] = {}  # None: admitted, but not yet submitted
        self.last_admitted = 0
        self._unsent: defaultdict[bytes, Unsent] = defaultdict(Unsent)

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter([request for request in self._requests.values() if request])

    def find(self, request_id: int) -> Request | None:
        return self._requests.get(request_id)

    def admit(self, request_id: int) -> None:
        self._requests.setdefault(request_id, None)
        self.last_admitted = request_id

    def was_released(self, request_id: int) -> bool:
        return request_id <= self.last_admitted and request_id not in self._requests

    def unsent_to(self, reader: bytes) -> Unsent:
        if reader not in self._unsent:
            self._forget_readers()
        return self._unsent[reader]

    def open(self, request: Request) -> None:
        self._requests[request.id] = request

    def attach(self, request: Request, submit: Submit, reader: bytes) -> None:
        """A worker that has taken the request over reads the log from its beginning."""
        if submit.epoch > request.submit.epoch:
            request.submit.epoch, request.unsent = submit.epoch, self.unsent_to(reader)
            for events in request.log.pack():
                request.unsent.append(events)

    def release(self, request_id: int) -> Request | None:
        return self._requests.pop(request_id, None)

    def take_unsent(self, now: float) -> list[tuple[bytes, Events]]:
        return [(reader, Events(unsent.take(), now)) for reader, unsent in self._unsent.items() if unsent]

    def _forget_readers(self) -> None:
        """Drop the readers that have no request. Nobody reports a worker's death here, but a dead one has none."""
        in_use = {request.unsent for request in self}
        for reader in [reader for reader, unsent in self._unsent.items() if not unsent and unsent not in in_use]:
            del self._unsent[reader]
