"""Keeps an engine's processes alive.

| When this dies or falls silent | then                                                                    |
| a worker                       | the router moves its requests, and another is started                   |
| a gateway                      | another is started; the router ends the requests that it had            |
| a rank                         | all ranks of its replica are replaced                                   |
| a scheduler                    | it is replaced, and so are its ranks, which may be part-way into a step |
| the router                     | the engine stops with an error, as it does if any child cannot start up |

A replica that keeps failing is retired, and the engine stops when it was the last.

It makes no difference which host a child is on. When a host is lost, so are its children. Its replicas are retired
until it returns; workers that had joined from there are not started again, and can never stop the engine.
"""

import asyncio
import itertools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from tailrace.errors import EngineError
from tailrace.ipc import control
from tailrace.ipc.control import Control, Start
from tailrace.ipc.settings import Settings
from tailrace.ipc.status import Process, Role
from tailrace.launcher.backoff import Backoff
from tailrace.launcher.child import Child, LocalChild, rank_module, wait_until_gone
from tailrace.launcher.fork_server import ForkServer, forks_ranks
from tailrace.launcher.liveness import is_stuck
from tailrace.launcher.multinode.remote import RemoteHost
from tailrace.launcher.replica import Replica, Slot, plan_replicas, refund_crashes

log = logging.getLogger(__name__)

_SHUTTING_DOWN = "the server is shutting down"
_LAST_REPORTS_SECONDS = 0.5
_GOODBYE_SECONDS: dict[Role, float] = {"router": 3.0, "gateway": 8.0}
_EXIT_SECONDS = 30.0  # for a killed rank to give its GPU back
_LAST_EXIT_SECONDS = 5.0


class Observer:
    """Follows the children without deciding anything about their lives."""

    def on_start(self, child: Child) -> None: ...
    def on_message(self, child: Child, message: Control) -> None: ...
    def on_death(self, child: Child) -> None: ...


class Supervisor:
    """Starts a child for each slot (a role and an index), and replaces those that die, by the table above.

    The children are spawned by the constructor, and wait for `begin`. `started` is set once all of them are ready.
    `ended` resolves when the engine is to stop, with an `EngineError` if it failed; `close` then ends the children.
    """

    def __init__(
        self, settings: Settings, gateways: Sequence[str], listener: int | None, hosts_by_rank: Mapping[int, RemoteHost]
    ) -> None:
        self.notice = ""
        self.is_draining = False
        self.before_drain: Callable[[], Awaitable[None]] | None = None  # the router takes requests until this returns
        self.replaces_gateways = True  # until their port is closed
        self.observers: list[Observer] = []
        self._settings = settings
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self.started = asyncio.Event()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._modules = _modules(settings, gateways)
        self._hosts: dict[Slot, RemoteHost] = {("rank", index): host for index, host in hosts_by_rank.items()}
        self._start: Start | None = None
        self._replicas = plan_replicas(settings)
        self._replica_of = {slot: replica for replica in self._replicas for slot in replica.slots}
        self._dying: list[Child] = []  # killed, and not yet seen to have exited
        self._num_restarts: Counter[str] = Counter()
        self._backoffs: dict[Slot, Backoff] = defaultdict(partial(Backoff, settings.max_restarts))
        self._num_start_ticks = 0
        self._device_type: str | None = None  # of the first rank that was ready
        self._undrained: set[Child] | None = None  # the gateways, once the router has drained
        self._fork_server = ForkServer()
        self._children = {slot: self._spawn(slot) for slot in self._modules}

    def begin(self, template: Start) -> None:
        """The children have been importing while the model was found; now tell them of it."""
        self._start = template
        for child in self._children.values():
            self._send_start(child)
        self._tick()

    def children(self, role: Role) -> list[Child]:
        return [child for child in self._children.values() if child.role == role]

    def add_workers(self, host: RemoteHost, count: int) -> None:
        slots: Iterator[Slot] = (("worker", index) for index in itertools.count())
        for slot in itertools.islice((slot for slot in slots if slot not in self._modules), count):
            self._modules[slot], self._hosts[slot] = "tailrace.workers", host
            self._start_child(slot)

    def remove_workers(self, host: RemoteHost) -> None:
        for slot in [slot for slot, where in self._hosts.items() if where is host and slot[0] == "worker"]:
            del self._modules[slot], self._hosts[slot]
            self._backoffs.pop(slot, None)

    def can_spare(self, host: RemoteHost) -> bool:
        return any(not replica.is_retired and host not in self._hosts_of(replica) for replica in self._replicas)

    def reinstate(self, host: RemoteHost) -> None:
        """It is back, so each retired replica with ranks there gets a fresh start, once it has all of its hosts."""
        for replica in self._replicas:
            if replica.is_retired and host in self._hosts_of(replica) and not self._lacks_host(replica):
                log.info("replica %d is started again", replica.index)
                replica.is_retired, replica.backoff = False, Backoff(self._settings.max_restarts)
                self._restart_replica(replica, replica.incarnation, self._loop.time() + _EXIT_SECONDS)

    def drain(self) -> None:
        """Refuses new requests, and ends the engine when the open ones have finished or their time is up."""
        if not self.started.is_set():
            self.end()
            return
        if self.is_draining:
            return
        self.is_draining = True
        log.info("finishing open requests, for up to %g s", self._settings.drain_timeout)
        self._draining = self._loop.create_task(self._drain_router())  # the loop's own reference is weak
        self._loop.call_later(self._settings.drain_timeout, self._cut_open_requests)

    async def _drain_router(self) -> None:
        if self.before_drain:
            await self.before_drain()
        self._send_to("router", control.Drain())

    def _cut_open_requests(self) -> None:
        """The schedulers outlive the requests for a moment, to report their figures for the log."""
        self._send_to("router", control.Stop(_SHUTTING_DOWN))
        self._loop.call_later(_LAST_REPORTS_SECONDS, self.end)

    def end(self, failure: str | None = None) -> None:
        if self.ended.done():
            return
        stop = control.Stop(f"the engine has stopped: {failure}" if failure else _SHUTTING_DOWN)
        self._send_to("router", stop)
        self._send_to("gateway", stop)
        if failure:
            self.ended.set_exception(EngineError(failure))
        else:
            self.ended.set_result(None)

    def close(self) -> None:
        """When this returns, every child is gone, unless it hangs in the kernel."""
        children, self._children = list(self._children.values()), {}
        for child in children:
            child.hang_up()
        self._fork_server.close()
        for child in sorted(children, key=lambda child: child.role in _GOODBYE_SECONDS):
            wait_until_gone([child], _GOODBYE_SECONDS.get(child.role, 0.0) if self.started.is_set() else 0.0)
            child.kill()
        for child in wait_until_gone([*children, *self._dying], _LAST_EXIT_SECONDS):
            log.warning("%s was killed, but has not exited", child)

    def _hosts_of(self, replica: Replica) -> set[RemoteHost]:
        return {self._hosts[slot] for slot in replica.ranks if slot in self._hosts}

    def _lacks_host(self, replica: Replica) -> bool:
        return not all(host.is_present for host in self._hosts_of(replica))

    def _spawn(self, slot: Slot) -> Child:
        if host := self._hosts.get(slot):
            return host.spawn(*slot)
        if slot[0] == "rank" and forks_ranks(self._settings):
            return self._fork_server.spawn(slot[1])
        inherited = [self._listener] if slot[0] == "gateway" and self._listener is not None else []
        gives_way = self._start is None and forks_ranks(self._settings)  # at the launch, to the fork server
        return LocalChild(*slot, self._modules[slot], inherited, gives_way)

    def _start_child(self, slot: Slot) -> None:
        self._children[slot] = self._spawn(slot)
        self._send_start(self._children[slot])

    def _send_start(self, child: Child) -> None:
        assert self._start is not None
        start = replace(self._start, role=child.role, index=child.index, name=child.name, listener=self._listener)
        replica = self._replica_of.get((child.role, child.index))
        child.send(replica.localize(start) if replica else start)
        child.watch(self._on_message, self._on_exit)
        for observer in self.observers:
            observer.on_start(child)

    def _kill(self, slots: list[Slot]) -> None:
        for child in filter(None, (self._children.pop(slot, None) for slot in slots)):
            child.kill()
            self._dying.append(child)

    def _restart(self, slot: Slot) -> None:
        """Of a worker or a gateway."""
        is_vacant = slot in self._modules and slot not in self._children  # hosts come and go meanwhile
        if is_vacant and not self.ended.done() and (self.replaces_gateways or slot[0] != "gateway"):
            self._num_restarts[slot[0]] += 1
            try:
                self._start_child(slot)
            except OSError as error:  # the machine is out of processes, memory or descriptors, perhaps only for now
                self._kill([slot])
                self._restart_later(slot, f"a {slot[0]} could not be started: {error}", skips_backoff=False)
            self._publish_roster()

    def _restart_replica(self, replica: Replica, incarnation: int, deadline: float) -> None:
        """Starts what it lacks, once the processes before have let go of their GPUs and ports."""
        if replica.incarnation != incarnation or self.ended.done():
            return
        old = (child for child in self._dying if self._replica_of.get((child.role, child.index)) is replica)
        if stuck := next((child for child in old if not child.is_gone()), None):
            if self._loop.time() < deadline:
                self._loop.call_later(0.005, self._restart_replica, replica, incarnation, deadline)
            else:
                self._retire(replica, f"{stuck} was killed, but has not exited; a driver or a file system may hang")
            return
        vacant = [slot for slot in replica.slots if slot not in self._children]
        self._num_restarts.update(replica.roles_lost)
        replica.roles_lost.clear()
        try:
            for slot in vacant:
                self._start_child(slot)
        except OSError as error:
            self._replace(replica, vacant, f"a {slot[0]} could not be started: {error}")
        self._publish_roster()

    def _send_to(self, role: Role, message: Control) -> None:
        for child in self.children(role) if self._start else ():
            child.send(message)

    def _on_message(self, child: Child, message: Control) -> None:
        replica = self._replica_of.get(slot := (child.role, child.index))
        match message:
            case control.Ready(_, str(device_type)) if self._device_type not in (None, device_type):
                where = f"{child} runs on {device_type} and other ranks on {self._device_type}"
                self._on_exit(child, f"{where}: torch sees no GPU on one of the hosts")
            case control.Ready():
                self._device_type = message.device_type or self._device_type
                self.notice = message.notice or self.notice
                self._backoffs.pop(slot, None)  # workers and gateways count only if they die before they are ready
                if replica and all(each in self._children and self._children[each].is_ready for each in replica.slots):
                    replica.note_ready(self._loop.time())
                self._publish_roster()
            case control.Heartbeat() | control.Progress() if replica and child.role == "rank":
                for rank in filter(None, map(self._children.get, replica.ranks)):
                    rank.num_silent_ticks = 0  # those that have loaded wait in silence for the slowest
            case control.StepOverdue(incarnation) if replica and incarnation == replica.incarnation:
                seconds = self._settings.step_timeout
                cause = f"a step took more than {seconds:g} s"
                self._replace(replica, replica.ranks, cause, has_crashed=True, seconds_ago=seconds)
            case control.CulpritFound() if replica:
                refund_crashes(self._replicas, replica, message)
            case control.ReplicaFailed(index, name, cause):
                if (scheduler := self._children.get(("scheduler", index))) and scheduler.name == name:
                    self._on_exit(scheduler, cause)
            case control.Drained() if self._undrained is None and child.role == "router":
                self._undrained = {gateway for gateway in self.children("gateway") if gateway.is_ready}
                for gateway in self._undrained:
                    gateway.send(control.Drain())
                self._note_drained(child)
            case control.Drained():
                self._note_drained(child)
        for observer in self.observers:
            observer.on_message(child, message)

    def _note_drained(self, child: Child) -> None:
        if self._undrained is not None:
            self._undrained.discard(child)
            if not self._undrained:
                self.end()

    def _on_exit(self, child: Child, exit_reason: str | None = None) -> None:
        assert self._start is not None
        has_crashed = exit_reason is not None or not child.was_killed_from_outside
        slot, exit_reason = (child.role, child.index), exit_reason or child.startup_error or child.exit_reason()
        replica = self._replica_of.get(slot)
        fails_startup = not self.started.is_set() and (replica is not None or not child.is_ready)
        if fails_startup or child.role == "router" or self.ended.done():
            self.end(exit_reason)
        elif replica:
            slots = replica.slots if child.role == "scheduler" else replica.ranks
            self._replace(replica, slots, exit_reason, has_crashed=has_crashed and child.is_ready)
        else:
            self._kill([slot])
            self._note_drained(child)
            if child.role == "worker":
                suspects = child.take_suspects(self._start.folder)
                self._send_to("router", control.WorkerLost(child.name, suspects, has_crashed))
            for observer in self.observers:
                observer.on_death(child)
            self._restart_later(slot, exit_reason, skips_backoff=child.is_ready)

    def _replace(
        self, replica: Replica, slots: list[Slot], cause: str, *, has_crashed: bool = False, seconds_ago: float = 0.0
    ) -> None:
        if self._lacks_host(replica) and not self._is_last(replica):
            self._retire(replica, cause)  # at once, since `reinstate` follows whenever the host returns
            return
        self._take_down(replica, slots, has_crashed)
        now = self._loop.time()
        wait = replica.backoff.next_wait(now - seconds_ago) if replica.note_loss(slots) else 0.0
        if wait is None:
            self._retire(replica, self._one_too_many(cause))
            return
        log.warning(
            "%s; starting %s", cause, "a new scheduler and ranks" if replica.scheduler in slots else "new ranks"
        )
        self._loop.call_later(wait, self._restart_replica, replica, replica.incarnation, now + wait + _EXIT_SECONDS)

    def _take_down(self, replica: Replica, slots: list[Slot], has_crashed: bool = False) -> None:
        if replica.scheduler in slots:
            self._send_to("router", control.SchedulerLost(replica.index, replica.incarnation, has_crashed))
        elif scheduler := self._children.get(replica.scheduler):
            scheduler.send(control.RanksLost(replica.incarnation, has_crashed))
        self._kill(slots)
        replica.incarnation += 1
        self._publish_roster()

    def _is_last(self, replica: Replica) -> bool:
        return all(other.is_retired for other in self._replicas if other is not replica)

    def _retire(self, replica: Replica, cause: str) -> None:
        if self._is_last(replica):
            self.end(cause)
            return
        log.error("%s; replica %d is taken out, and the others serve on", cause, replica.index)
        replica.is_retired = True
        replica.note_loss(replica.slots)
        self._take_down(replica, replica.slots)

    def _restart_later(self, slot: Slot, cause: str, *, skips_backoff: bool) -> None:
        self._publish_roster()
        if slot not in self._modules:
            log.warning("%s", cause)
            return
        wait = 0.0 if skips_backoff else self._backoffs[slot].next_wait(self._loop.time())
        if wait is None:
            joined = self._hosts.get(slot)
            give_up = joined.dismiss if joined else self.end
            give_up(self._one_too_many(cause))
            return
        log.warning("%s; starting another", cause)
        self._loop.call_later(wait, self._restart, slot)

    def _one_too_many(self, cause: str) -> str:
        return f"{cause}, and the limit of {self._settings.max_restarts} restarts is reached"

    def _tick(self) -> None:
        self._loop.call_later(control.HEARTBEAT_SECONDS, self._tick)
        self._num_start_ticks += not self.started.is_set()
        num_start_ticks = self._num_start_ticks if self.started.is_set() else None
        for slot, child in list(self._children.items()):
            if self._children.get(slot) is child and is_stuck(child, num_start_ticks):
                child.kill()
                self._on_exit(child, f"{child} stopped answering")
        self._dying = [child for child in self._dying if not child.is_gone()]
        self._check_sockets()

    def _check_sockets(self) -> None:
        """Connections outlive their files, so a cleaned folder does no harm until a new process has to connect."""
        assert self._start is not None
        is_replacing = self.started.is_set() and not all(child.is_ready for child in self._children.values())
        addresses = self._start.addresses
        paths = (each[0].url.removeprefix("ipc://") for each in (addresses.clients, addresses.pool, addresses.replicas))
        if is_replacing and not all(map(os.path.exists, paths)):
            self.end(
                f"a process cannot be replaced, since the sockets in {self._start.folder} have been deleted; "
                "set TMPDIR to a folder that nothing cleans"
            )

    def _publish_roster(self) -> None:
        ready = {slot: child for slot in self._modules if (child := self._children.get(slot)) and child.is_ready}
        if len(ready) == len(self._modules):
            self.started.set()
        replicas = {slot: replica.index for slot, replica in self._replica_of.items()}
        processes = [Process(*slot, child.pid, child.host, replicas.get(slot)) for slot, child in ready.items()]
        retired = [replica.index for replica in self._replicas if replica.is_retired]
        self._send_to("router", control.Roster(processes, dict(self._num_restarts), self.started.is_set(), retired))


def _modules(settings: Settings, gateways: Sequence[str]) -> dict[Slot, str]:
    """The module that each slot runs. They are spawned in this order, so the slowest to start come first."""
    by_role: dict[Role, Sequence[str]] = {
        "rank": [rank_module(settings)] * settings.num_ranks,
        "router": ["tailrace.workers.router"],
        "scheduler": ["tailrace.engine.scheduler"] * settings.data_parallel_size,
        "worker": ["tailrace.workers"] * (settings.num_postprocess_workers or 1),
        "gateway": gateways,
    }
    return {(role, index): module for role, modules in by_role.items() for index, module in enumerate(modules)}
