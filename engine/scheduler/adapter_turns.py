"""The running sequences use at most --max-loras adapters, since the ranks have only so many slots.

A request whose adapter has no slot lets later ones pass. Meanwhile the adapter that has had its slot for longest serves
only the requests that had arrived when it got it. So no request waits for ever, and each turn still runs a whole batch.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tailrace.engine.scheduler.adapters import Adapter
from tailrace.engine.scheduler.sequence import Request


@dataclass(slots=True)
class _Turn:
    last_request_id: int  # of those that were waiting when it began
    num_running: int = 0  # sequences


class AdapterTurns:
    """Which adapters have a slot. The batcher reports each sequence that starts or stops running."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._turns: dict[Adapter, _Turn] = {}  # the oldest first

    def runnable(self, waiting: Iterable[Request]) -> Iterator[Request]:
        """Those that their adapters do not hold back, in the same order."""
        ending = None
        for request in waiting:
            if request.adapter is None:
                yield request
            elif turn := self._turns.get(request.adapter):
                if turn is not ending or request.id <= turn.last_request_id:
                    yield request
            elif len(self._turns) < self._num_slots:
                yield request
            elif ending is None:
                ending = next(iter(self._turns.values()))

    def start(self, request: Request, waiting: Iterable[Request]) -> None:
        if request.adapter:
            if request.adapter not in self._turns:
                self._turns[request.adapter] = _Turn(max(each.id for each in (request, *waiting)))
            self._turns[request.adapter].num_running += 1

    def stop(self, request: Request) -> None:
        if request.adapter:
            turn = self._turns[request.adapter]
            turn.num_running -= 1
            if not turn.num_running:
                del self._turns[request.adapter]
