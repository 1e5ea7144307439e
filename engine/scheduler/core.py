"""The scheduler without its sockets or a clock: messages in, messages out.

A request waits for its grammar to compile, if it has one; then for its blocks from another engine, if it names one;
and then it starts, and its sequences are the batcher's.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

from tailrace.engine.scheduler.adapters import Adapters
from tailrace.engine.scheduler.batcher import Batcher
from tailrace.engine.scheduler.crash_isolation import CrashIsolation
from tailrace.engine.scheduler.event_log import EventLogs
from tailrace.engine.scheduler.intake import Intake
from tailrace.engine.scheduler.kv_cache.manager import KvCacheManager
from tailrace.engine.scheduler.kv_transfer.connector import KvConnector, OtherEngines
from tailrace.engine.scheduler.latencies import Latencies
from tailrace.engine.scheduler.maintenance import Maintenance
from tailrace.engine.scheduler.queue_limit import QueueLimit
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.engine.scheduler.reports import Reporter
from tailrace.engine.scheduler.resumption import resume
from tailrace.engine.scheduler.sequence import Request
from tailrace.ipc import commands, control, event_log, plans, replicas
from tailrace.ipc.generation import Failure
from tailrace.ipc.kv_transfer import FromKvTransfer
from tailrace.ipc.lora import not_loaded
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.ipc.status import RequestCounts, SchedulerStatus, Totals

log = logging.getLogger(__name__)
_CRASHED = Failure(500, "the model's processes crashed three times while running this request")
_TOO_SMALL = "the new ranks have too little memory for the context that the engine began with"
_NOT_FINITE = Failure(500, "the model's logits hold NaN or infinity: its weights are damaged, or overflow its --dtype")


@dataclass(frozen=True)
class Wires:
    """Where the scheduler's output goes: sockets in its process, queues in a test."""

    to_worker: Callable[[bytes, object], object]
    to_rank: Callable[[bytes, bytes], object]
    to_router: Callable[[replicas.FromScheduler], object]
    to_launcher: Callable[[control.Control], object]
    other_engines: OtherEngines
    on_release: Callable[[list[event_log.Event]], object] | None = None


class Scheduler:
    """Takes requests from workers, plans steps for the ranks, and appends what they sample to each event log."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        wires: Wires,
        first_seed: int,
        replica: int = 0,
        incarnation: int = 0,
    ) -> None:
        has_kv_events = settings.grpc_port is not None and settings.enable_prefix_caching
        self.has_begun = False  # it is in the state of the other replicas, and the router may place requests here
        self.totals = Totals()
        self.ranks = Ranks(settings.tensor_parallel_size, wires.to_rank, incarnation)
        self._state = partial(replicas.ReplicaState, replica, incarnation)
        self._wires = wires
        self._now = 0.0
        self._intake = Intake(model, settings.enable_prefix_caching, first_seed)
        self._event_logs = EventLogs()
        self._latencies = Latencies()
        self._reporter = Reporter(wires.to_router, is_on=settings.reports_requests)
        self._latencies.on_first_token = self._reporter.first_token
        self._latencies.on_finished = self._reporter.finished
        self._kv_cache = KvCacheManager(records_events=has_kv_events)
        self.kv_connector = KvConnector(self._kv_cache, self.ranks, wires.other_engines, self._start)
        self._batcher = Batcher(self._kv_cache, settings.max_num_seqs, self.totals, self._latencies, settings.max_loras)
        self._batcher.on_prefilled = lambda sequence: self.kv_connector.on_prefilled(sequence, self._now)
        self._crash_isolation = CrashIsolation()
        self._queue_limit = QueueLimit(settings.max_queue_time, self._fail)
        self._compiling: dict[int, Request] = {}  # by id
        self._num_served_at_culprit = 0
        self._adapters = Adapters(self.ranks, settings.model_names)
        self._maintenance = Maintenance(settings, self, self._batcher, self.ranks)
        wires.to_router(self._state())

    @property
    def max_model_len(self) -> int:
        return self._intake.max_model_len

    @property
    def oldest_step(self) -> int | None:
        """The step that the ranks are running."""
        return self._batcher.in_flight[0].step_id if self._batcher.in_flight else None

    def set_time(self, now: float) -> None:
        self._now = self._latencies.now = now

    def step(self) -> None:
        """Keep the ranks busy, and send what is new to the workers."""
        self.kv_connector.expire(self._now)
        self._queue_limit.expire(self._now)
        if self._batcher.lacks_cache:
            self.kv_connector.producer.make_way(self._now)
        if self._crash_isolation.clear_if_proven():
            self._batcher.preempt(self._batcher.running.values())
        if self._maintenance.is_active:
            self._maintenance.step()
        if self._maintenance.is_active and self._maintenance.holds_steps:
            if ending := self._batcher.plan_endings(self.ranks.incarnation):
                self.ranks.tell_all(ending)
        elif self.ranks.capacity is not None:
            while plan := self._batcher.plan(self.ranks.incarnation, self._crash_isolation.alone):
                self.ranks.tell_all(plan)
        self._reporter.flush(self._now)
        for reader, events in self._event_logs.take_unsent(self._now):
            self._wires.to_worker(reader, events)  # if the worker is dead, the next one reads the whole event log

    def from_worker(self, worker: bytes, message: event_log.ToScheduler) -> None:
        if isinstance(message, event_log.Submit):
            self._submit(worker, message)
        elif request := self._event_logs.find(message.request_id):
            self._batcher.finish(request.sequences[message.choice], "stop")

    def from_router(self, message: replicas.ToScheduler) -> None:
        if not isinstance(message, replicas.Ledger):
            self._run_command(message)
            return
        for request_id in message.admitted:
            self._event_logs.admit(request_id)
        for request_id in message.released:
            self._release(request_id, "abort")
        for request_id in message.completed:  # this can overtake the worker's `StopChoice`
            self._release(request_id, "stop")
        for request_id in message.moved:
            self._release(request_id, None)

    def from_rank(self, peer: bytes, message: plans.FromRank) -> None:
        if message.incarnation > self.ranks.incarnation:  # new ranks can be heard from before the launcher
            self.lose_ranks(message.incarnation - 1, has_crashed=True)
        if message.incarnation != self.ranks.incarnation:
            return
        match message:
            case plans.StepResult():
                self._commit(message)
            case plans.RankHello():
                if self.ranks.greet(peer, message):
                    self._use_new_ranks(message.capacity)
            case plans.RankResult():
                self.ranks.commands.on_result(peer, message.result)
            case FromKvTransfer():
                self.kv_connector.from_rank(message.message)
            case _:
                assert_never(message)

    def lose_ranks(self, incarnation: int, *, has_crashed: bool) -> None:
        """What the ranks held was a cache: every live sequence waits to be computed again from its tokens."""
        if incarnation < self.ranks.incarnation:
            return
        blamed = self._requests_at_ranks() if has_crashed else {}
        self.ranks.replace(incarnation + 1)
        self._batcher.forget_ranks()
        self.kv_connector.forget_ranks()
        self._maintenance.forget_ranks()
        for culprit in self._crash_isolation.crashed(blamed):
            self._fail(culprit, _CRASHED)
            num_served = self.totals.finished.get("stop", 0) + self.totals.finished.get("length", 0)
            self._wires.to_launcher(
                control.CulpritFound(num_served > self._num_served_at_culprit, culprit.submit.has_crashed_elsewhere)
            )
            self._num_served_at_culprit = num_served
        outdated = [
            each.id for each in self._event_logs if each.adapter and not self._adapters.is_current(each.adapter)
        ]
        self._wires.to_router(
            self._state(None, self._crash_isolation.suspects + outdated, [each.id for each in blamed])
        )

    def status(self) -> SchedulerStatus:
        running = {sequence.request for sequence in self._batcher.running.values()}
        waiting = set(self._batcher.waiting) - running
        counts = RequestCounts(len(running), len(waiting) + len(self._compiling) + len(self.kv_connector.consumer))
        blocks, histograms = self._kv_cache.block_counts, (self._latencies.histograms, self._latencies.lengths)
        return SchedulerStatus(counts, blocks, self.totals, len(self._event_logs), *histograms)

    def has_unfinished(self) -> bool:
        return bool(
            self._batcher.running or self._batcher.waiting or self._compiling or len(self.kv_connector.consumer)
        )

    def fail_unfinished(self, failure: Failure) -> None:
        for request in self._event_logs:
            if not request.is_finished:
                self._fail(request, failure)

    def clear_cache(self) -> None:
        """Running sequences are computed again too."""
        self._batcher.preempt(self._batcher.running.values())
        self._kv_cache.reset_prefix_cache()

    def _requests_at_ranks(self) -> dict[Request, int]:
        """Those in a step, each with its number of rows, and those whose grammars the ranks are compiling."""
        requests = self._batcher.requests_in_flight()
        if self.ranks.capacity is not None:
            requests.update(self._compiling.values())
        return requests

    def _run_command(self, command: commands.SchedulerCommand) -> None:
        reply: Callable[[Any], object] = self._wires.to_router
        match command:
            case commands.ReadStatus():
                reply(commands.StatusResult(command.id, status=self.status()))
            case commands.ReadKvEvents():
                cursor, changes = self._kv_cache.events_since(command.cursor)
                reply(commands.KvEventsResult(command.id, cursor=cursor, changes=changes))
            case commands.ResetPrefixCache():
                self._kv_cache.reset_prefix_cache()
                reply(commands.Result(command.id))
            case commands.Begin():
                reply(commands.Result(command.id, self._begin(command)))
            case commands.LoadAdapter() | commands.UnloadAdapter() | commands.ListAdapters():
                self._adapters.run(command, reply)
            case _:
                self._maintenance.run(command, reply)

    def _begin(self, command: commands.Begin) -> str | None:
        if self.max_model_len < command.max_model_len:
            return _TOO_SMALL
        for stray in self._event_logs:
            self._release(stray.id, None)
        self._event_logs.last_admitted = command.last_log_id
        self._intake.max_model_len, self.has_begun = command.max_model_len, True
        return None

    def _use_new_ranks(self, capacity: plans.Capacity) -> None:
        is_replacement = self._kv_cache.max_sequence_tokens > 0
        self._kv_cache.reset(capacity)
        room = self._kv_cache.max_sequence_tokens
        if is_replacement and room < self.max_model_len:
            raise RuntimeError(_TOO_SMALL)
        self._intake.max_model_len = min(self.max_model_len, room)
        self._batcher.use_ranks(capacity)
        for request in self._event_logs:
            if request.is_finished:
                self._forget_grammar(request)
            elif request.grammar_command is not None:  # it cannot run until the new ranks have compiled it too
                self._batcher.block(request)
                self._compiling[request.id] = request
                self.ranks.commands.reopen(request.grammar_command)
        self.ranks.begin(capacity)
        self._wires.to_router(self._state(self.max_model_len))

    def _submit(self, reader: bytes, submit: event_log.Submit) -> None:
        if request := self._event_logs.find(submit.request_id):
            self._event_logs.attach(request, submit, reader)
        elif not self._event_logs.was_released(submit.request_id):
            adapter = self._adapters.acquire(submit.adapter) if submit.adapter else None
            request = self._intake.new_request(submit, self._event_logs.unsent_to(reader), self._now, adapter)
            self._event_logs.open(request)
            loss = None
            if submit.has_moved:
                loss, submit.kv_producer = resume(request, self._now), None  # whose blocks are on offer no longer
            if submit.has_crashed_elsewhere:
                self._crash_isolation.crashed({request: 1})
            self._queue_limit.watch(request)
            if failure := loss or self._maintenance.refusal(submit):
                self._fail(request, failure)
            elif request.is_finished:
                return
            elif submit.adapter and not adapter:
                self._fail(request, Failure(404, not_loaded(submit.adapter)))
            elif submit.sampling.grammar:
                self._compile(request)
            else:
                self.kv_connector.start_or_fetch(request, self._now)

    def _compile(self, request: Request) -> None:
        self._compiling[request.id] = request
        command = plans.CompileGrammar(request.id, request.submit.sampling.grammar)
        request.grammar_command = self.ranks.commands.issue(command, partial(self._on_compiled, request))

    def _on_compiled(self, request: Request, error: str | None) -> None:
        del self._compiling[request.id]
        if error is None:
            self.kv_connector.start_or_fetch(request, self._now)
        else:
            self._fail(request, Failure(400, error))

    def _forget_grammar(self, request: Request) -> None:
        self._compiling.pop(request.id, None)
        if request.grammar_command is not None:
            self.ranks.commands.revoke(request.grammar_command, undo=plans.CompileGrammar(request.id, None))
            request.grammar_command = None

    def _start(self, request: Request) -> None:
        is_resuming = len(request.log) > request.submit.has_moved  # one that moved while it was queued stays behind
        if not request.log and request not in self._queue_limit:
            request.append(event_log.Started(request.id, request.seed, request.adapter_id))
        followers = {follower for sequence in request.sequences for follower in sequence.followers}
        ready = [sequence for sequence in request.sequences if sequence not in followers]
        self._batcher.unblock(ready, first=is_resuming)

    def _commit(self, result: plans.StepResult) -> None:
        sequence_ids = self._batcher.in_flight[0].sequence_ids
        for row, message in result.errors.items():
            if sequence := self._batcher.running.get(sequence_ids[row]):
                self._fail(sequence.request, Failure(400, message))
        for row in result.broken_rows:
            if sequence := self._batcher.running.get(sequence_ids[row]):
                log.error("a request fails: %s", _NOT_FINITE.message)
                self._fail(sequence.request, _NOT_FINITE)
                self._kv_cache.reset_prefix_cache()  # the CPU's cache keeps no NaN, so a later hit would hide it
        self._batcher.commit(result)

    def _fail(self, request: Request, failure: Failure) -> None:
        self._halt(request, "error")
        request.append(event_log.Failed(request.id, failure))

    def _release(self, request_id: int, reason: str | None) -> None:
        """With no reason it goes on at another replica, which counts and records it."""
        request = self._event_logs.release(request_id)
        self._reporter.released(request_id, request, self._now)
        if request:
            self._halt(request, reason)
            if reason:
                self._latencies.released(request)
            if request.adapter:
                self._adapters.release(request.adapter)
            request.sequences = []  # they point back at it: without the cycle, all is freed at once
            if self._wires.on_release and reason:
                self._wires.on_release(list(request.log))

    def _halt(self, request: Request, reason: str | None) -> None:
        for sequence in request.sequences:
            self._batcher.finish(sequence, reason)
        self._forget_grammar(request)
        self.kv_connector.consumer.cancel(request)
        self._crash_isolation.drop(request)
        self._queue_limit.drop(request)
