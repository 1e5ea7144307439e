"""Messages between a launcher and its children, over each child's own pipe."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tailrace.ipc.blame import Suspects
from tailrace.ipc.commands import Command, Result
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.ipc.status import Process, Role

HEARTBEAT_SECONDS = 1.0


class Address(Struct, frozen=True):
    """A ZeroMQ address. With a key, the socket speaks CURVE and admits only peers that hold the same."""

    url: str
    key: str | None = None
    is_vital: bool = False  # the process that dials it exits when the connection drops

    def of_replica(self, index: int) -> "Address":
        """Each replica's scheduler has a socket of its own: on the next port, or in a numbered file."""
        if not index:
            return self
        host, _, port = self.url.rpartition(":")
        return replace(self, url=f"{host}:{int(port) + index}" if host.startswith("tcp://") else f"{self.url}-{index}")


class Addresses(Struct, frozen=True, kw_only=True):
    """Each socket as this child must see it: its owner binds every address of the list, and others dial the first."""

    clients: list[Address]  # the router's, for clients
    pool: list[Address]  # the router's, for workers
    logs: list[Address]  # a scheduler's, for workers: it serves the event logs. A worker is given the first replica's
    plans: list[Address]  # a scheduler's, for its ranks
    replicas: list[Address] = []  # the router's, for schedulers


class _Message(Struct, tag=True, kw_only=True):
    pass


class Start(_Message, kw_only=True):
    """Launcher -> child, first."""

    role: Role
    index: int
    name: str  # its identity on the sockets that it dials; no other process ever has the same
    settings: Settings
    model: ModelInfo
    addresses: Addresses
    folder: str  # owner-only, and removed at the end
    launch_id: str = ""  # tells this engine from an earlier one at the same address
    operator_key: bytes = b""  # for `client.ByOperator`; never sent to another host
    replica: int = 0  # of schedulers and ranks; a rank's `index` is within that
    incarnation: int = 0  # of schedulers and ranks: how often the replica's ranks were replaced
    store: str | None = None  # of ranks: HOST:PORT of the rendezvous; None when all are on one host and use `folder`
    local_rank: int = 0  # of ranks: which of those on this host
    num_local_ranks: int = 1
    listener: int | None = None  # of gateways: the inherited descriptor of the HTTP port
    modules: str | None = None  # of workers on another host: the folder of users' modules that were sent there

    @property
    def engine_index(self) -> int:
        """As the launcher and the log number it: ranks through all replicas."""
        return self.index + (self.replica * self.settings.tensor_parallel_size if self.role == "rank" else 0)


class Progress(_Message):
    """Child -> launcher, while it starts."""

    done: int
    total: int


class Ready(_Message):
    """Child -> launcher."""

    notice: str = ""  # for the start-up message
    device_type: str | None = None  # of a rank that runs a model


class Forked(_Message):
    """Fork server -> launcher, for each pipe that it was sent; the launcher passes it on as the new child's word."""

    pid: int = 0
    error: str | None = None  # why there is no child


class CannotStart(_Message):
    """Child -> launcher, just before it exits."""

    message: str


class Heartbeat(_Message):
    """Child -> launcher, from the child's main loop, so that a stuck loop is noticed. Ranks have deadlines instead,
    and send it only while they read weights.
    """


class StepOverdue(_Message):
    """Scheduler -> launcher: replace these ranks."""

    incarnation: int


class RanksLost(_Message):
    """Launcher -> scheduler: the ranks of this incarnation are gone, and new ones are coming."""

    incarnation: int
    has_crashed: bool  # as in `WorkerLost`


class CulpritFound(_Message):
    """Scheduler -> launcher: a request, which has now failed, was the cause of the ranks' last crashes."""

    has_served: bool  # some choice has finished well since the culprit before
    has_crashed_elsewhere: bool = False  # it came here from a replica that it had crashed too


class SchedulerLost(_Message):
    """Launcher -> router: the replica's scheduler is gone, if it began with this incarnation or an earlier one."""

    replica: int
    incarnation: int
    has_crashed: bool = False  # as in `WorkerLost`


class ReplicaFailed(_Message):
    """Router -> launcher: this scheduler cannot be brought to the state of the others, so start it afresh."""

    replica: int
    scheduler: str  # its name
    cause: str


class WorkerLost(_Message):
    """Launcher -> router."""

    name: str
    suspects: Suspects | None = None  # None: it left no note, or its host was lost
    has_crashed: bool = False  # or was stuck, or ran out of memory. False: somebody killed it


class Roster(_Message):
    """Launcher -> router, at every change."""

    processes: list[Process]  # those that are ready
    restarts: dict[str, int]
    has_started: bool  # every process has been ready at once
    retired: list[int] = []  # the replicas that have been given up


class Drain(_Message):
    """Launcher -> router: refuse new requests, and answer `Drained` when none is open.

    Then launcher -> gateways: answer `Drained` when the clients have taken the responses that wait for them.
    """


class Drained(_Message):
    """Router or gateway -> launcher."""


class Stop(_Message):
    """Launcher -> router and gateways: end every open request with this error. They exit when the pipe closes."""

    message: str


class Register(Command):
    """The `LLM` that owns the engine -> launcher -> every worker, present and future: import this, under this name.

    It runs code, so it travels over pipes alone. The launcher answers the owner once every worker has answered.
    """

    name: str
    target: str  # module:qualified.name
    paths: list[str]  # folders to look in, after the worker's own


class Launch(_Message):
    """`LLM` -> the launcher that it owns, first."""

    settings: dict[str, Any]


class Launched(_Message):
    """Launcher -> owner. The engine stops when the owner closes the pipe."""

    endpoint: Address
    model: ModelInfo
    operator_key: bytes


Control = (
    Start
    | Progress
    | Ready
    | Forked
    | CannotStart
    | Heartbeat
    | StepOverdue
    | RanksLost
    | CulpritFound
    | SchedulerLost
    | ReplicaFailed
    | WorkerLost
    | Roster
    | Drain
    | Drained
    | Stop
    | Register
    | Result
    | Launch
    | Launched
)
