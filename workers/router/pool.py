"""Which worker has which request. An open request is with exactly one worker, or waits here for the first to join."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tailrace.ipc.lru import LruCache
from tailrace.ipc.pool import MAX_SHORT_BODY_BYTES, Adapters, Assign, Cancel, Grant, Load, Output, Placed, Welcome
from tailrace.ipc.status import WorkerLoad
from tailrace.workers.router.affinity import fingerprints

# Work is counted in bytes of text to tokenize.
_BYTES_PER_REQUEST = 8192  # what postprocessing a response of some hundred tokens costs
_CACHED_SPEEDUP = 16  # text whose ids are cached must still be parsed and rendered
_MIN_CACHED_BYTES = 4096  # less is ignored, or one shared line would draw every new conversation to the same worker
_ENTRY_OVERHEAD_BYTES = 512


@dataclass(slots=True)
class _Member:
    name: bytes
    index: int
    parts_sent: LruCache[int, None]  # by fingerprint: a guess at what its tokenizer's cache holds
    requests: dict[int, Assign] = field(default_factory=dict)
    unprepared: dict[int, int] = field(default_factory=dict)  # the work left, by request with a long body
    num_unprepared_bytes: int = 0  # the sum of those
    num_assigned: int = 0
    last_request_id: int = 0
    load: Load = Load()  # noqa: RUF009 - it is frozen

    @property
    def backlog(self) -> int:
        return len(self.requests) * _BYTES_PER_REQUEST + self.num_unprepared_bytes

    def work_for(self, num_bytes: int, parts: dict[int, int]) -> int:
        num_cached = sum(size for fingerprint, size in parts.items() if fingerprint in self.parts_sent)
        return num_bytes if num_cached < _MIN_CACHED_BYTES else num_bytes - num_cached + num_cached // _CACHED_SPEEDUP

    def note_unprepared(self, request_id: int, num_bytes: int, parts: dict[int, int]) -> None:
        self.unprepared[request_id] = work = self.work_for(num_bytes, parts)
        self.num_unprepared_bytes += work
        for fingerprint, size in parts.items():
            self.parts_sent.put(fingerprint, None, 2 * size + _ENTRY_OVERHEAD_BYTES)  # the worker holds text and ids

    def note_prepared(self, request_id: int) -> None:
        self.num_unprepared_bytes -= self.unprepared.pop(request_id, 0)


class Pool:
    """The live workers and their requests."""

    def __init__(self, send: Callable[[bytes, object], object], tokenizer_cache_bytes: int) -> None:
        self._send = send
        self._tokenizer_cache_bytes = tokenizer_cache_bytes
        self._members: dict[bytes, _Member] = {}
        self._owners: dict[int, _Member] = {}
        self._unplaced: dict[int, Assign] = {}
        self._never_joined: set[bytes] = set()  # workers that died first, whose `Join` may yet arrive
        self._adapters: Adapters | None = None  # None: those of the launch, which workers know
        self._welcome: Welcome | None = None
        self._unwelcomed: list[bytes] = []

    def __len__(self) -> int:
        return len(self._members)

    def greet(self, name: bytes) -> None:
        self._unwelcomed.append(name)
        if self._welcome:
            self.welcome(self._welcome)

    def welcome(self, welcome: Welcome) -> None:
        """Every worker that has said hello, or will."""
        self._welcome = welcome
        while self._unwelcomed:
            self._send(self._unwelcomed.pop(), welcome)

    def join(self, name: bytes, index: int) -> None:
        if name in self._never_joined:
            self._never_joined.remove(name)
            return
        self._members[name] = _Member(name, index, LruCache(self._tokenizer_cache_bytes))
        if self._adapters:
            self._send(name, self._adapters)
        waiting, self._unplaced = self._unplaced, {}
        for assign in waiting.values():
            self.place(assign)

    def announce(self, adapters: Adapters) -> None:
        """To every worker, present and future."""
        self._adapters = adapters
        for name in self._members:
            self._send(name, adapters)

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
        """Give it to the worker that has the least to do, this request included. Workers with equally much take turns.

        So a conversation returns to the worker that has its ids, unless waiting there would cost more than they save.
        """
        if not self._members:
            self._unplaced[assign.request_id] = assign
            return
        members, num_bytes = self._members.values(), len(assign.body)
        if num_bytes > MAX_SHORT_BODY_BYTES:
            parts = fingerprints(assign.body) if len(members) > 1 and self._tokenizer_cache_bytes else {}
            member = min(members, key=lambda m: (m.backlog + m.work_for(num_bytes, parts), m.last_request_id))
            member.note_unprepared(assign.request_id, num_bytes, parts)
        else:
            member = min(members, key=lambda m: (m.backlog, m.last_request_id))
        member.requests[assign.request_id] = assign
        member.num_assigned += 1
        member.last_request_id = assign.request_id
        self._owners[assign.request_id] = member
        self._send(member.name, assign)  # if the worker has just died, `lose` will hand the request back

    def announce_placement(self, assign: Assign) -> None:
        if member := self._owners.get(assign.request_id):  # else the next worker finds it in the `Assign`
            self._send(member.name, Placed(assign.request_id, assign.placement))

    def grant(self, grant: Grant) -> None:
        self._send(self._owners[grant.request_id].name, grant)

    def remove(self, request_id: int, *, tell_worker: bool) -> None:
        self._unplaced.pop(request_id, None)
        if member := self._owners.pop(request_id, None):
            del member.requests[request_id]
            member.note_prepared(request_id)
            if tell_worker:
                self._send(member.name, Cancel(request_id))

    def hear_from(self, name: bytes, output: Output) -> bool:
        """False for a worker that was given up: its requests are with another, so its output counts for nothing."""
        if member := self._members.get(name):
            member.load = output.load
            for request_id in output.prepared:
                member.note_prepared(request_id)
        return member is not None

    def num_held(self) -> int:
        return sum(member.load.num_open for member in self._members.values())

    def loads(self) -> list[WorkerLoad]:
        members = sorted(self._members.values(), key=lambda member: member.index)
        return [
            WorkerLoad(m.index, len(m.requests), m.num_assigned, m.load.lag_seconds, m.load.cpu_seconds)
            for m in members
        ]
