"""One connection of a node to the launcher. The children started and the files received over it end with it."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tailrace.errors import EngineError
from tailrace.ipc import blame, nodes
from tailrace.ipc.aio import LoopLink
from tailrace.ipc.client import Health
from tailrace.ipc.connection_watch import SILENCE_SECONDS
from tailrace.ipc.control import Address, Addresses, Control, Ready, Start
from tailrace.ipc.hostnames import split_url, tcp_url
from tailrace.ipc.lifeline import CUT_OFF_STATUS, UNREACHABLE
from tailrace.ipc.sockets import Link
from tailrace.launcher.child import Child, LocalChild, rank_module, wait_until_gone
from tailrace.launcher.fork_server import ForkServer, forks_ranks
from tailrace.launcher.multinode.model_copy import ModelCopy

log = logging.getLogger(__name__)
_EXIT_SECONDS = 10.0
_REAPING_SECONDS = 0.01


@dataclass(frozen=True)
class NodeConfig:
    """What stays the same when a node connects again."""

    launcher: Address
    hello: Callable[[], nodes.Offer]  # called once the launcher has been reached
    localize: Callable[[Start], Start]  # puts this host's own paths and devices in
    drain_seconds: float | None = None  # how long it stays after SIGTERM, for the engine to drain; None: it just leaves
    model: ModelCopy | None = None


class NodeSession:
    """Starts and kills children as the launcher orders, and relays the messages between it and them."""

    def __init__(self, config: NodeConfig, link: Link[nodes.ToNode], folder: str, is_rejoining: bool = False) -> None:
        self._config = config
        self._is_rejoining = is_rejoining
        self._link = link
        self._folder = folder
        self._loop = asyncio.get_running_loop()
        self._children: dict[str, Child] = {}
        self._dying: dict[str, Child] = {}
        self._fork_server = ForkServer()
        self._has_served = self._is_draining = False
        self._outcome: asyncio.Future[bool] = self._loop.create_future()
        self._launcher = LoopLink(link, self._on_order)

    async def run(self) -> bool:
        """True when the node is done, False when the connection dropped. Raises the `EngineError` that it is told."""
        self._loop.add_signal_handler(signal.SIGINT, self._end)
        self._loop.add_signal_handler(signal.SIGTERM, self._terminate)
        self._launcher.send(self._config.hello())
        try:
            while not self._outcome.done() and not self._link.is_cut():
                self._launcher.send(self._pulse())
                await asyncio.wait([self._outcome], timeout=nodes.PULSE_SECONDS)
            # A node that was told to stop must not spend ten minutes on connecting again, and then serve on.
            return self._outcome.result() if self._outcome.done() else self._is_draining
        finally:
            for child in self._children.values():
                child.kill()
            self._fork_server.close()
            wait_until_gone([*self._children.values(), *self._dying.values()], _EXIT_SECONDS)
            self._launcher.close()

    def health(self) -> Health:
        """Of this host's own processes. Another thread may call it."""
        if self._is_draining:
            return "draining"
        children = list(self._children.values())
        if children and all(child.is_ready for child in children) and not self._link.socket.closed:
            return "ready"
        return "recovering" if self._has_served or self._is_rejoining else "starting"

    def _end(self, failure: str | None = None) -> None:
        if self._outcome.done():
            return
        if failure:
            self._outcome.set_exception(EngineError(failure))
        else:
            self._outcome.set_result(True)

    def _terminate(self) -> None:
        """A job's launcher signals every task at once, and the first one needs these ranks to finish its requests."""
        if self._config.drain_seconds is None or not self._children:
            self._end()
        else:
            self._is_draining = True
            self._launcher.send(nodes.Terminated())
            self._loop.call_later(self._config.drain_seconds, self._end)

    def _on_order(self, order: nodes.ToNode) -> None:
        if self._outcome.done():
            return
        try:
            match order:
                case nodes.AskDigests():
                    self._answer(order)
                case nodes.FilePiece():
                    self._store(order)
                case nodes.Spawn():
                    self._spawn(order.start)
                case nodes.Relayed() if order.name in self._children:
                    self._children[order.name].send(order.message)
                case nodes.Kill():
                    if order.name in self._children:
                        self._remove(order.name)
                    self._report_when_gone(order.name)
                case nodes.Farewell():
                    self._end(order.failure)
        except (ValueError, OSError) as error:
            self._end(str(error))

    def _answer(self, question: nodes.AskDigests) -> None:
        try:
            if self._config.model and (digests := self._config.model.digests(question.names)) is not None:
                self._launcher.send(nodes.Digests(digests))
        except ValueError as error:
            self._launcher.send(nodes.Digests({}, str(error)))

    def _store(self, piece: nodes.FilePiece) -> None:
        path = Path(os.path.normpath(Path(self._folder, piece.path)))
        if not path.is_relative_to(self._folder):
            raise ValueError(f"the launcher sent a file for {piece.path}, which is outside this node's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.data)

    def _spawn(self, start: Start) -> None:
        known = start.addresses
        pool, logs, plans = (
            [self._via_launcher_host(each) for each in some] for some in (known.pool, known.logs, known.plans)
        )
        addresses = Addresses(clients=[], pool=pool, logs=logs, plans=plans)
        start = self._config.localize(replace(start, folder=self._folder, addresses=addresses))
        if start.role == "rank" and forks_ranks(start.settings):
            child = self._fork_server.spawn(start.engine_index)
        else:
            module = rank_module(start.settings) if start.role == "rank" else "tailrace.workers"
            child = LocalChild(start.role, start.engine_index, module)
        self._children[start.name] = child
        child.send(start)
        child.watch(partial(self._on_message, start.name), partial(self._on_exit, start.name))
        self._launcher.send(nodes.Spawned(start.name, child.pid))

    def _via_launcher_host(self, address: Address) -> Address:
        """That port on the host by which this node reached the launcher. The engine's own name for it may be of no use
        here: it may listen on 0.0.0.0, or behind NAT.
        """
        launcher = self._config.launcher
        return Address(tcp_url(split_url(launcher.url)[0], split_url(address.url)[1]), launcher.key, is_vital=True)

    def _on_message(self, name: str, child: Child, message: Control) -> None:
        if isinstance(message, Ready):
            self._has_served = True
            log.info("%s is ready", child)
        self._launcher.send(nodes.Relayed(name, message))

    def _remove(self, name: str) -> blame.Suspects | None:
        self._dying[name] = self._children.pop(name)
        self._dying[name].kill()
        return blame.take_note(self._folder, name)

    def _report_when_gone(self, name: str) -> None:
        """Its replacement will need its GPU. This must not block, since other replicas' ranks may run here."""
        if name in self._dying and not self._dying[name].is_gone():
            self._loop.call_later(_REAPING_SECONDS, self._report_when_gone, name)
        elif not self._link.socket.closed:
            self._dying.pop(name, None)
            self._launcher.send(nodes.Gone(name))

    def _on_exit(self, name: str, child: Child) -> None:
        note = self._remove(name)
        suspects = None if child.status == CUT_OFF_STATUS else note
        self._launcher.send(nodes.Exited(name, child.status or 0, suspects, child.has_seen_oom_kill))
        if child.role == "worker" and child.startup_error:
            # If the link is down, `run` soon notices. If only the worker's ports are closed, it never does.
            seconds = 2 * SILENCE_SECONDS if child.startup_error.startswith(UNREACHABLE) else 0
            self._loop.call_later(seconds, self._give_up, child.startup_error)

    def _give_up(self, error: str) -> None:
        if not self._has_served and not self._link.is_cut():
            self._end(error)

    def _pulse(self) -> nodes.Pulse:
        suspended = [name for name, child in self._children.items() if child.is_suspended()]
        notes = {name: blame.read_note(self._folder, name) for name in self._children}
        return nodes.Pulse(suspended, {name: note for name, note in notes.items() if note})
