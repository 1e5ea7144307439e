"""Which worker has which request. An open request is with exactly one worker, or waits here for the first to join."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tailrace.ipc.pool import Assign, Cancel, Load
from tailrace.ipc.status import WorkerLoad


@dataclass(slots=True)
class _Member:
    name: bytes
    index: int
    requests: dict[int, Assign] = field(default_factory=dict)
    num_assigned: int = 0
    last_request_id: int = 0
    load: Load = Load()  # noqa: RUF009 - it is frozen


class Pool:
    """The live workers and their requests."""

    def __init__(self, send: Callable[[bytes, object], object]) -> None:
        self._send = send
        self._members: dict[bytes, _Member] = {}
        self._owners: dict[int, _Member] = {}
        self._unplaced: dict[int, Assign] = {}
        self._never_joined: set[bytes] = set()  # workers that died first, whose `Join` may yet arrive

    def __len__(self) -> int:
        return len(self._members)

    def join(self, name: bytes, index: int) -> None:
        if name in self._never_joined:
            self._never_joined.remove(name)
            return
        self._members[name] = _Member(name, index)
        waiting, self._unplaced = self._unplaced, {}
        for assign in waiting.values():
            self.place(assign)

    def lose(self, name: bytes) -> list[Assign]:
        """The requests that the worker had, each to be placed again or ended."""
        member = self._members.pop(name, None)
        if member is None:
            self._never_joined.add(name)
            return []
        for request_id in member.requests:
            del self._owners[request_id]
        return list(member.requests.values())

    def place(self, assign: Assign) -> None:
        """Give it to the worker with the fewest requests. Workers with equally few take turns."""
        if not self._members:
            self._unplaced[assign.request_id] = assign
            return
        member = min(self._members.values(), key=lambda member: (len(member.requests), member.last_request_id))
        member.requests[assign.request_id] = assign
        member.num_assigned += 1
        member.last_request_id = assign.request_id
        self._owners[assign.request_id] = member
        self._send(member.name, assign)  # if the worker has just died, `lose` will hand the request back

    def remove(self, request_id: int, *, tell_worker: bool) -> None:
        self._unplaced.pop(request_id, None)
        if member := self._owners.pop(request_id, None):
            del member.requests[request_id]
            if tell_worker:
                self._send(member.name, Cancel(request_id))

    def hear_from(self, name: bytes, load: Load) -> bool:
        """False for a worker that was given up: its requests are with another, so its output counts for nothing."""
        if member := self._members.get(name):
            member.load = load
        return member is not None

    def num_held(self) -> int:
        return sum(member.load.num_open for member in self._members.values())

    def loads(self) -> list[WorkerLoad]:
        members = sorted(self._members.values(), key=lambda member: member.index)
        return [
            WorkerLoad(m.index, len(m.requests), m.num_assigned, m.load.lag_seconds, m.load.cpu_seconds)
            for m in members
        ]
