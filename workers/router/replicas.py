"""The engine's replicas as one: each scheduler's way from joining to serving, and what follows when it dies."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from tailrace.ipc import commands, control, pool
from tailrace.ipc.client import Error
from tailrace.ipc.commands import Result
from tailrace.ipc.replicas import ReplicaState
from tailrace.ipc.status import ReplicaStatus, SchedulerStatus
from tailrace.workers.router.broadcast import Broadcast, Results, awaits_requests, one_result
from tailrace.workers.router.placements import Placements
from tailrace.workers.router.pool import Pool
from tailrace.workers.router.replica import Phase, Replica
from tailrace.workers.router.tally import Tally, total

log = logging.getLogger(__name__)
_CRASHED = Error(500, "three schedulers crashed while they had this request")
_KV_EVENTS_PER_SCHEDULER = 2**40  # so that a cursor from one scheduler means nothing to the next


class Replicas:
    """The engine starts when every replica has its ranks and the launch's adapters. Its context is their shortest."""

    def __init__(
        self,
        count: int,
        adapters: Mapping[str, str],
        workers: Pool,
        to_scheduler: Callable[[bytes, object], object],
        to_launcher: Callable[[control.Control], object],
        end_request: Callable[[int, Error], None],
    ) -> None:
        self._replicas = [Replica(index, to_scheduler) for index in range(count)]
        self._workers, self._to_launcher, self._end_request = workers, to_launcher, end_request
        self._max_model_len: int | None = None  # None until the engine starts
        self._last_awaited: int | None = None  # the newest of the requests that a pause is waiting for
        self._tally = Tally(count)
        self._broadcast = Broadcast(self._replicas, self._restart)
        self.placements = Placements(self._replicas, workers.announce_placement)
        for name, folder in adapters.items():
            self._broadcast.presume(commands.LoadAdapter(name, folder))

    @property
    def is_any_ready(self) -> bool:
        return any(replica.is_ready for replica in self._replicas)

    def from_scheduler(self, peer: bytes, message: ReplicaState | commands.SchedulerResult) -> None:
        if isinstance(message, ReplicaState):
            self._note_state(peer, message)
        elif replica := next((each for each in self._replicas if each.peer == peer), None):
            if message.id != commands.BEGIN_ID:
                self._broadcast.on_result(replica, message)
            elif message.error:
                self._restart(replica, message.error)
            else:
                replica.phase = Phase.UP
                self.placements.fail_over()
        self._begin_those_that_can()

    def lose_scheduler(self, lost: control.SchedulerLost) -> None:
        if (replica := self._replicas[lost.replica]).incarnation <= lost.incarnation:
            replica.incarnation = lost.incarnation
            self._give_up(replica, has_crashed=lost.has_crashed)

    def note_retired(self, indices: list[int]) -> None:
        for replica in self._replicas:
            replica.is_retired = replica.index in indices
        self._broadcast.settle()

    def flush(self) -> None:
        for replica in self._replicas:
            replica.send_ledger()
        if self._last_awaited is not None and not self.placements.has_any_up_to(self._last_awaited):
            self._last_awaited = None
            self._broadcast.give(commands.EndWait(), lambda results: None)

    def run(self, command: commands.ClientCommand | commands.OperatorCommand, reply: Callable[[Result], None]) -> None:
        if isinstance(command, commands.ReadKvEvents):
            self._read_kv_events(command, reply)
        elif self._max_model_len is None and not isinstance(command, commands.ClientCommand):
            reply(Result(command.id, "the engine is still starting", 503))
        elif awaits_requests(command):
            self._last_awaited = self.placements.newest_id
            self._broadcast.give(replace(command, last_awaited=self._last_awaited), partial(self._answer, reply))
        else:
            self._broadcast.give(command, partial(self._answer, reply))

    def read_status(self, reply: Callable[[SchedulerStatus, list[ReplicaStatus]], None]) -> None:
        def answer(results: Results) -> None:
            for index, result in results.items():
                assert isinstance(result, commands.StatusResult)
                self._tally.note(index, result.status)
            whole = total([self._tally.of(replica.index) for replica in self._replicas])
            whole.requests.waiting += self.placements.num_unplaced
            reply(whole, list(map(self._describe, self._replicas)))

        self._broadcast.give(commands.ReadStatus(), answer)

    def _describe(self, replica: Replica) -> ReplicaStatus:
        unready = "starting" if self._max_model_len is None else "failed" if replica.is_retired else "recovering"
        status, health = self._tally.of(replica.index), "ready" if replica.is_ready else unready
        return ReplicaStatus(replica.index, health, status.requests, status.kv_blocks, status.totals)

    def _answer(self, reply: Callable[[Result], None], results: Results) -> None:
        if isinstance(result := one_result(results), commands.AdaptersResult):
            result.folders = self._broadcast.standing.adapter_folders
            self._workers.announce(pool.Adapters(result.folders))
        reply(result)

    def _read_kv_events(self, command: commands.ReadKvEvents, reply: Callable[[Result], None]) -> None:
        if len(self._replicas) > 1:
            reply(Result(command.id, "an engine of several replicas has no one prefix cache to report on", 501))
            return
        replica, incarnation = self._replicas[0], self._replicas[0].incarnation

        def answer(results: Results) -> None:
            result = results[0]
            assert isinstance(result, commands.KvEventsResult)
            reply(replace(result, cursor=result.cursor + replica.incarnation * _KV_EVENTS_PER_SCHEDULER))

        cursor = None if command.cursor is None else command.cursor - incarnation * _KV_EVENTS_PER_SCHEDULER
        self._broadcast.give(commands.ReadKvEvents(cursor), answer)

    def _note_state(self, peer: bytes, state: ReplicaState) -> None:
        replica = self._replicas[state.replica]
        if state.incarnation > replica.incarnation:  # a new scheduler can be heard from before the launcher
            self._give_up(replica)
            replica.phase, replica.peer, replica.incarnation = Phase.CATCHING_UP, peer, state.incarnation
            self._broadcast.catch_up(replica)
        if replica.peer == peer:
            replica.max_model_len, replica.pinned = state.max_model_len, state.pinned
            replica.in_crashed_step = set(state.in_crashed_step)
            if state.max_model_len is None:
                self.placements.forget_cache(replica)
            self.placements.fail_over()

    def _begin_those_that_can(self) -> None:
        loaded = {
            replica: replica.max_model_len
            for replica in self._replicas
            if replica.phase is Phase.CATCHING_UP and replica.max_model_len and self._broadcast.has_caught_up(replica)
        }
        if self._max_model_len is None:
            if len(loaded) < len(self._replicas):
                return
            self._max_model_len = min(loaded.values())
            self._workers.welcome(pool.Welcome(self._max_model_len))
        for replica in loaded:
            replica.phase = Phase.BEGINNING
            replica.command(commands.Begin(self._max_model_len, self.placements.last_log_id, id=commands.BEGIN_ID))

    def _restart(self, replica: Replica, cause: str) -> None:
        if replica.is_present:
            where = f"replica {replica.index}: " if self._max_model_len else ""
            self._to_launcher(control.ReplicaFailed(replica.index, replica.peer.decode(), where + cause))
            self._give_up(replica)

    def _give_up(self, replica: Replica, *, has_crashed: bool = False) -> None:
        if not replica.is_present:
            return
        replica.forget_scheduler()
        self._tally.forget_scheduler(replica.index)
        for request_id in self.placements.lose_scheduler(replica, has_crashed=has_crashed):
            log.error("a request is given up: %s", _CRASHED.message)
            self._end_request(request_id, _CRASHED)
        self._broadcast.forget(replica)
        self.placements.fail_over()
