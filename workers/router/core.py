"""Admission, and each request's one ending.

The router keeps a request's original bytes, and how much of its event log the client has been sent, until its last
chunk is out. With those, any worker can take it over. Only `_close` ends a request that was admitted.
"""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from tailrace.ipc import client, commands, control, pool
from tailrace.ipc.budget import ALLOWANCE_BYTES, admission_limit, in_mib
from tailrace.ipc.client import End, Error, Head
from tailrace.ipc.codec import UndecodableError
from tailrace.ipc.priority import BACKGROUND_HEADER, waited_too_long
from tailrace.ipc.replicas import FromScheduler, Reports
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Sent
from tailrace.ipc.status import ReplicaStatus, SchedulerStatus, Status
from tailrace.workers.router.budget import Budget
from tailrace.workers.router.mailbox import UNREAD, Mailbox, Mailboxes
from tailrace.workers.router.pool import Pool
from tailrace.workers.router.replicas import Replicas
from tailrace.workers.router.request_log.core import RequestLog, Tracer
from tailrace.workers.router.verdicts import DeathRecord, judge

log = logging.getLogger(__name__)
_MAX_WRAPPING_BYTES = 16  # that msgpack puts around a gateway's body
_MAX_HEADER_CHARACTERS = 2**17
_ABORTED = Error(499, "the client aborted the request")


@dataclass(frozen=True)
class Wires:
    """Where the router's output goes: sockets in its process, queues in a test."""

    to_client: Callable[[bytes, bytes], Sent]
    to_worker: Callable[[bytes, object], object]
    to_scheduler: Callable[[bytes, object], object]
    to_launcher: Callable[[control.Control], object]
    tracer: Tracer | None = None


@dataclass(slots=True)
class _Open:
    mailbox: Mailbox
    client_id: int
    assign: pool.Assign
    arrived_at: float
    deaths: DeathRecord = field(default_factory=DeathRecord)


class Router:
    """Admits clients' requests, gives each to a worker, and forwards the workers' output to the right client."""

    def __init__(
        self, settings: Settings, adapters: Mapping[str, str], endpoint: str, wires: Wires, operator_key: bytes = b""
    ) -> None:
        self._operator_key = operator_key
        self._settings = settings
        self._endpoint = endpoint
        self._wires = wires
        self._pool = Pool(wires.to_worker, settings.max_tokenizer_cache_bytes)
        self._open: dict[int, _Open] = {}
        self._last_id = 0
        self._budget = Budget(settings.request_memory_bytes)
        self._mailboxes = Mailboxes(settings, self._budget, wires.to_client, self._close)
        self._replicas = Replicas(
            settings.data_parallel_size, adapters, self._pool, wires.to_scheduler, wires.to_launcher, self._close
        )
        self._placements = self._replicas.placements
        self.request_log = RequestLog(settings, wires.tracer)
        self._placements.on_placed = self.request_log.placed
        self._placements.on_scheduler_lost = self.request_log.lose_scheduler
        self._roster = control.Roster([], {}, has_started=False)
        self._is_draining = False
        self._failure: str | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._mailboxes.due)

    def from_client(self, peer: bytes, message: client.FromClient) -> None:
        mailbox = self._mailboxes.of(peer)
        match message:
            case client.Request() if message.id in mailbox.request_ids:
                mailbox.post(client.Unreadable(f"the id {message.id} is that of a request still open"))
            case client.Request():
                self._admit(mailbox, message)
            case client.Abort() if message.id in mailbox.request_ids:
                self._close(mailbox.request_ids[message.id], UNREAD if message.is_unread else _ABORTED)
            case client.HealthQuery():
                mailbox.post(client.HealthReply(message.id, self._health()))
            case client.StatusQuery():
                self._mailboxes.expect_answer(peer)
                self._replicas.read_status(partial(self._answer_status, peer, message.id))
            case client.Answered() if self._is_operator(message.key):
                self.request_log.answered_by_gateway(message)
            case client.ByOperator() if self._is_operator(message.key):
                self._run(peer, message.id, message.command)
            case client.ByOperator():
                mailbox.post(commands.Result(message.id, "only the engine's operator may give this command", 403))
            case commands.ReadKvEvents() if self._settings.output_filter:
                refusal = "KV events hold the ids of generated tokens, and this server filters its output"
                mailbox.post(commands.Result(message.id, refusal, 403))
            case commands.Command():
                self._run(peer, message.id, message)

    def from_unreadable_client(self, peer: bytes, error: UndecodableError) -> None:
        mailbox = self._mailboxes.of(peer)
        mailbox.post(client.Unreadable(str(error)))
        request_id = client.id_of_malformed_request(error.frame)
        if request_id is not None and request_id not in mailbox.request_ids:
            mailbox.chunks.ends.append(End(request_id, Error(400, f"the request is malformed: {error}")))
            self.request_log.refused("", {}, Error(400, "the request is malformed"))

    def from_worker(self, name: bytes, message: pool.FromWorker) -> None:
        if isinstance(message, pool.Hello):
            self._pool.greet(name)
        elif isinstance(message, pool.Join):
            self._pool.join(name, message.index)
        elif self._pool.hear_from(name, message):
            self._forward(message)

    def from_scheduler(self, name: bytes, message: FromScheduler) -> None:
        if isinstance(message, Reports):
            for report in message.reports:
                self.request_log.from_scheduler(report)
        else:
            self._replicas.from_scheduler(name, message)

    def from_launcher(self, message: control.Control) -> None:
        match message:
            case control.Roster():
                self._roster = message
                self._replicas.note_retired(message.retired)
            case control.SchedulerLost():
                self._replicas.lose_scheduler(message)
            case control.WorkerLost():
                self._move_requests(message)
            case control.Drain():
                self._is_draining = True
            case control.Stop():
                self._failure = message.message
                for request_id in list(self._open):
                    self._close(request_id, Error(503, message.message))

    def beat(self) -> None:
        self._mailboxes.send_heartbeats()
        self.request_log.tick()
        if seconds := self._settings.max_queue_time:
            for request_id in self._placements.waiting_longer_than(seconds):
                self._close(request_id, Error(429, waited_too_long(seconds)))
        self._mailboxes.drop_stalled()

    def flush(self) -> None:
        self._mailboxes.flush()
        self._replicas.flush()
        if self._is_draining and not self._open and not self.has_unsent and not self.request_log.awaits_reports:
            self._wires.to_launcher(control.Drained())

    def _is_operator(self, key: bytes) -> bool:
        return bool(key) and secrets.compare_digest(key, self._operator_key)

    def _run(self, peer: bytes, client_id: int, command: commands.ClientCommand | commands.OperatorCommand) -> None:
        self._mailboxes.expect_answer(peer)
        self._replicas.run(command, lambda result: self._mailboxes.answer(peer, replace(result, id=client_id)))

    def _admit(self, mailbox: Mailbox, request: client.Request) -> None:
        refusal, num_bytes = self._refusal(request), max(ALLOWANCE_BYTES, pool.BODY_COPIES * len(request.body))
        if not refusal and not self._budget.admit(self._last_id + 1, num_bytes, is_background=_yields(request.headers)):
            refusal = self._no_room_for(num_bytes)
        if refusal:
            mailbox.chunks.ends.append(End(request.id, refusal))
            self.request_log.refused(request.route, request.headers, refusal)
            return
        self._last_id += 1
        key, now = secrets.token_hex(16), int(time.time())
        assign = pool.Assign(self._last_id, request.route, request.body, request.headers, key, now)
        self._open[self._last_id] = _Open(mailbox, request.id, assign, self.request_log.admitted(assign))
        assign.num_granted_bytes = num_bytes
        mailbox.request_ids[request.id] = self._last_id
        self._placements.admit(assign)
        self._pool.place(assign)

    def _refusal(self, request: client.Request) -> Error | None:
        if request.version != client.VERSION:
            return Error(400, f"protocol version {request.version} is unknown; this engine speaks {client.VERSION}")
        settings = self._settings
        limit = settings.max_grpc_request_bytes if request.route.startswith("_grpc/") else settings.max_request_bytes
        if len(request.body) > limit + _MAX_WRAPPING_BYTES:
            return Error(413, f"the body is larger than {limit} bytes")
        headers = request.headers
        if len(request.route) + len(headers) + sum(map(len, [*headers, *headers.values()])) > _MAX_HEADER_CHARACTERS:
            return Error(431, f"the route and headers have more than {_MAX_HEADER_CHARACTERS} characters")
        if self._failure or self._is_draining:
            return Error(503, self._failure or "the server is shutting down")
        if self._is_full(for_background=_yields(headers)):
            return Error(429, f"the queue is full: {len(self._open)} requests are open")
        return None

    def _is_full(self, *, for_background: bool = False) -> bool:
        """Work in the background takes only the places that are free, and takes none from a later request."""
        settings = self._settings
        num_taken = len(self._open) - (0 if for_background else self._budget.num_background_requests)
        return num_taken >= settings.max_num_seqs * settings.data_parallel_size + settings.max_queued_requests

    def _no_room_for(self, num_bytes: int) -> Error:
        limit = admission_limit(self._settings.request_memory_bytes)
        needs = f"the request needs {in_mib(num_bytes)} of memory"
        if num_bytes > limit:
            return Error(400, f"{needs} for its body; --max-request-memory leaves one request {in_mib(limit)}")
        return Error(429, f"{needs}, and other requests hold too much of --max-request-memory")

    def _settle(self, claim: pool.Claim, request: _Open) -> None:
        request.assign.num_granted_bytes = max(request.assign.num_granted_bytes, claim.num_bytes)
        if claim.is_for_output:
            self._budget.grow(claim.request_id, claim.num_bytes)
            while (largest := self._budget.to_end()) is not None:
                self._close(largest, Error(429, "--max-request-memory is used up, and this request held the most"))
        elif self._budget.admit(claim.request_id, claim.num_bytes, is_background=_yields(request.assign.headers)):
            self._pool.grant(pool.Grant(claim.request_id, claim.num_bytes))
        else:
            self._close(claim.request_id, self._no_room_for(claim.num_bytes))

    def _forward(self, output: pool.Output) -> None:
        find, mark_due = self._open.get, self._mailboxes.due.add
        for head in output.heads:
            if request := find(head.id):
                request.mailbox.chunks.heads.append(Head(request.client_id, head.content_type))
        for request_id, num_events, data in zip(output.ids, output.num_events, output.data, strict=True):
            if request := find(request_id):
                request.assign.num_delivered = num_events
                mark_due(request.mailbox)
                if data:
                    chunks = request.mailbox.chunks
                    chunks.ids.append(request.client_id)
                    chunks.data.append(data)
        for summary in output.summaries:
            self.request_log.from_worker(summary)
        for end in output.ends:
            if end.id in self._open:
                self._close(end.id, end.error, by_worker=True)
        for claim in output.claims:
            if request := find(claim.request_id):
                self._settle(claim, request)
        for routing in output.to_place:
            self._placements.place_prepared(routing)

    def _move_requests(self, lost: control.WorkerLost) -> None:
        assigns = self._pool.lose(lost.name.encode())
        for assign in assigns:
            self._open[assign.request_id].deaths.note_death(assign.num_delivered)
            self._placements.note_takeover(assign)
        trials = judge(lost, {assign.request_id: self._open[assign.request_id].deaths for assign in assigns})
        for assign in sorted(assigns, key=lambda assign: assign.request_id not in trials):  # the others must wait
            if self._open[assign.request_id].deaths.is_culprit:
                log.error("request %s is given up: its postprocessing killed or blocked two workers", assign.key)
                self._close(assign.request_id, Error(500, "postprocessing this request killed or blocked two workers"))
            else:
                assign.epoch, assign.trial = assign.epoch + 1, trials.get(assign.request_id)
                self._pool.place(assign)

    def _close(self, request_id: int, error: Error | None, *, by_worker: bool = False) -> None:
        request = self._open.pop(request_id)
        self._budget.release(request_id)
        self._pool.remove(request_id, tell_worker=not by_worker)
        self._placements.release(request_id, is_complete=error is None)
        self.request_log.ended(request.assign, request.arrived_at, error, by_worker=by_worker)
        del request.mailbox.request_ids[request.client_id]
        request.mailbox.chunks.ends.append(End(request.client_id, error))
        self._mailboxes.due.add(request.mailbox)

    def _health(self) -> client.Health:
        if self._failure:
            return "failed"
        if self._is_draining:
            return "draining"
        if not self._roster.has_started:
            return "starting"
        if not self._replicas.is_any_ready or not self._pool:
            return "recovering"
        return "full" if self._is_full() else "ready"

    def _answer_status(
        self, peer: bytes, client_id: int, scheduler: SchedulerStatus, replicas: list[ReplicaStatus]
    ) -> None:
        totals = scheduler.totals
        status = Status(
            endpoint=self._endpoint,
            health=self._health(),
            processes=self._roster.processes,
            requests=scheduler.requests,
            kv_blocks=scheduler.kv_blocks,
            totals=totals,
            acceptance_rate=totals.accepted_drafts / totals.drafts if totals.drafts else None,
            workers=self._pool.loads(),
            restarts=self._roster.restarts,
            records={"router": len(self._open), "scheduler": scheduler.num_logs, "worker": self._pool.num_held()},
            latencies=scheduler.latencies,
            replicas=replicas,
            lengths=scheduler.lengths,
            failures={route: dict(counts) for route, counts in self.request_log.failures.items()},
        )
        self._mailboxes.answer(peer, client.StatusReply(client_id, status))


def _yields(headers: Mapping[str, str]) -> bool:
    return headers.get(BACKGROUND_HEADER) == "1"
