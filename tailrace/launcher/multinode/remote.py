"""The launcher's stand-ins for another host and for the children there. Each such child ends exactly once."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from tailrace.ipc import nodes
from tailrace.ipc.blame import Suspects
from tailrace.ipc.control import Address, Addresses, Control, Register, Start
from tailrace.ipc.status import Role
from tailrace.launcher.child import Child
from tailrace.launcher.multinode.file_sync import FileSync

_FIRST_ARRIVAL_SECONDS = 1800.0  # a host may have to download the weights first
_RETURN_SECONDS = 10.0


class RemoteHost:
    """While its node is away, orders wait for it; a child that waits too long counts as dead."""

    def __init__(self, title: str, file_sync: FileSync | None = None) -> None:
        self.title = title
        self.hostname: str | None = None
        self.is_arriving = False  # it has connected, and its model is being compared, which may take minutes
        self.leader = self  # the host with rank 0 of its replica, which names the rendezvous when it arrives
        self._store: str | None = None
        self._file_sync = file_sync
        self._deliver: Callable[[nodes.ToNode], object] | None = None
        self._children: dict[str, RemoteChild] = {}
        self._dying: set[str] = set()

    @property
    def is_present(self) -> bool:
        return self._deliver is not None

    def spawn(self, role: Role, index: int) -> Child:
        child = RemoteChild(role, index, self)
        self._children[child.name] = child
        return child

    def expect(self, child: "RemoteChild") -> None:
        """From its `Start` on, and so not while the first host is still downloading the model."""
        if not self.is_present:
            seconds = _RETURN_SECONDS if self.hostname else _FIRST_ARRIVAL_SECONDS
            asyncio.get_running_loop().call_later(seconds, self._give_up, child, seconds)

    def dismiss(self, failure: str | None) -> None:
        if self._deliver:
            self._deliver(nodes.Farewell(failure))

    def arrive(self, hostname: str, deliver: Callable[[nodes.ToNode], object], store: str | None = None) -> None:
        self.hostname, self._deliver, self._store = hostname, deliver, store
        for child in self._children.values():
            child.host = hostname

    def lose(self) -> None:
        self._deliver = None
        self._dying.clear()
        for child in list(self._children.values()):
            child.suspects = None  # the host was lost, so the requests that its worker was running are not at fault
            child.die(f"{self.title} ({self.hostname}) is gone, and {child.role} {child.index} with it")

    def hear(self, message: nodes.Spawned | nodes.Relayed | nodes.Exited | nodes.Gone | nodes.Pulse) -> None:
        if isinstance(message, nodes.Pulse):
            for name, each in self._children.items():
                each.was_suspended, each.suspects = name in message.suspended, message.suspects.get(name)
        elif isinstance(message, nodes.Gone):
            self._dying.discard(message.name)
        elif child := self._children.get(message.name):
            child.hear(message)

    def flush_all(self) -> None:
        for child in self._children.values():
            self.flush(child)

    def flush(self, child: "RemoteChild") -> None:
        while self._deliver and self.leader.is_present and child.unsent:
            message = child.unsent.pop(0)
            if self._file_sync and isinstance(message, Start | Register):
                pieces, message = self._file_sync.pack(message)
                for piece in pieces:
                    self._deliver(piece)
            if isinstance(message, Start):
                start = replace(_without_secrets(message), store=self.leader._store or message.store)
                self._deliver(nodes.Spawn(start))
            else:
                self._deliver(nodes.Relayed(child.name, message))

    def forget(self, child: "RemoteChild", *, awaits_exit: bool) -> None:
        if self._children.pop(child.name, None) and self._deliver:
            self._deliver(nodes.Kill(child.name))
            if awaits_exit:
                self._dying.add(child.name)

    def holds(self, child: "RemoteChild") -> bool:
        return child.name in self._children

    def is_gone(self, child: "RemoteChild") -> bool:
        return not self.holds(child) and child.name not in self._dying

    def _give_up(self, child: "RemoteChild", seconds: float) -> None:
        if self.is_arriving:
            self.expect(child)
        elif not self.is_present:
            child.die(f"{self.title} did not connect within {seconds:g} s")


class RemoteChild(Child):
    """A process on another host. The supervisor treats it as a local one, and its node carries out the orders."""

    def __init__(self, role: Role, index: int, host: RemoteHost) -> None:
        super().__init__(role, index)
        self.pid, self.host = 0, host.hostname
        self.unsent: list[Control] = []
        self.was_suspended = False  # at the node's last pulse
        self.suspects: Suspects | None = None
        self._host = host

    def watch(self, on_message: Callable[[Child, Control], None], on_exit: Callable[[Child], None]) -> None:
        self._on_message, self._on_exit = on_message, on_exit
        self._host.expect(self)

    def send(self, message: Control) -> None:
        if self._host.holds(self):
            self.unsent.append(message)
            self._host.flush(self)

    def is_suspended(self) -> bool:
        return self.was_suspended

    def hang_up(self) -> None:
        self._host.forget(self, awaits_exit=False)

    def kill(self) -> None:
        self._host.forget(self, awaits_exit=True)

    def is_gone(self) -> bool:
        """It may live on for a while behind a cut link, but nobody listens to its name or incarnation any more."""
        return self._host.is_gone(self)

    def take_suspects(self, folder: str) -> Suspects | None:
        return self.suspects

    def hear(self, news: nodes.Spawned | nodes.Relayed | nodes.Exited) -> None:
        if isinstance(news, nodes.Spawned):
            self.pid = news.pid
        elif isinstance(news, nodes.Relayed):
            self._note(news.message)
            self._on_message(self, news.message)
        else:
            self.status, self.suspects, self.has_seen_oom_kill = news.status, news.suspects, news.has_seen_oom_kill
            self.die(self.startup_error and f"{self}: {self.startup_error}")

    def die(self, cause: str | None) -> None:
        if self._host.holds(self):
            self.startup_error = cause
            self.kill()
            self._on_exit(self)


def _without_secrets(start: Start) -> Start:
    """Of each socket only the TCP address remains, if it has one, and without its key: the node has its own copy."""

    def public(addresses: list[Address]) -> list[Address]:
        return [Address(address.url) for address in addresses if address.url.startswith("tcp://")]

    known = start.addresses
    addresses = Addresses(clients=[], pool=public(known.pool), logs=public(known.logs), plans=public(known.plans))
    settings = start.settings.without_secrets()
    return replace(start, settings=settings, addresses=addresses, listener=None, operator_key=b"")
