"""Messages between the launcher and a node: the small launcher on another host, which does as it is told.

They cross one CURVE connection. When it drops, both ends take every child of the node for dead.
"""

from typing import Any

from msgspec import Struct

from tailrace.ipc.blame import Suspects
from tailrace.ipc.control import Control, Start

PULSE_SECONDS = 0.2


class _Message(Struct, tag=True, kw_only=True):
    pass


class FileStamp(Struct, frozen=True):
    """Equal on two hosts only if it is one file, on a file system that they share."""

    size: int
    written_ns: int
    changed_ns: int
    inode: int


class _Arrival(_Message, kw_only=True):
    version: str
    host: str


class OfferRanks(_Arrival, kw_only=True):
    """Node -> launcher, first, from a host that holds ranks."""

    node_rank: int
    nnodes: int
    job_ids: dict[str, str]  # the variables that name its job
    is_by_hand: bool  # flags gave its place in the job, and no job launcher
    settings: dict[str, Any]  # those that were given there and that every host must agree on
    stamps: dict[str, FileStamp]  # of the model's files, by name
    problem: str | None  # why it could not find the model
    store: str | None = None  # HOST:PORT of the rendezvous, if it has rank 0 of a replica that spans hosts
    launch_id: str | None = None  # of the engine that it has run ranks for, if it is connecting again


class OfferWorkers(_Arrival, kw_only=True):
    """Node -> launcher, first, from `tailrace worker`."""

    count: int
    installed_plugins: list[str]


class AskDigests(_Message):
    """Launcher -> a node of ranks that waits to be admitted, again and again until it answers."""

    names: list[str]


class Digests(_Message):
    """Node -> launcher: the SHA-256 of each of those files."""

    by_name: dict[str, str]
    problem: str | None = None  # why it could not read them


class FilePiece(_Message):
    """Launcher -> a node of workers: append this to a file in its folder."""

    path: str
    data: bytes


class Spawn(_Message):
    """Launcher -> node. It holds no secret: the node fills in the key, its own paths and the launcher's address."""

    start: Start


class Spawned(_Message):
    """Node -> launcher."""

    name: str
    pid: int


class Relayed(_Message):
    """In both directions: what goes over the pipe of this child."""

    name: str
    message: Control


class Kill(_Message):
    """Launcher -> node, which answers `Gone`."""

    name: str


class Gone(_Message):
    """Node -> launcher: that child holds no GPU any more. For one that hangs in a driver, this never comes."""

    name: str


class Exited(_Message):
    """Node -> launcher."""

    name: str
    status: int
    suspects: Suspects | None  # from a worker's blame note
    has_seen_oom_kill: bool = False


class Pulse(_Message):
    """A heartbeat, in both directions. The launcher learns that a node is gone when sending it one fails."""

    suspended: list[str] = []
    suspects: dict[str, Suspects] = {}  # what each worker's blame note says now, should it be killed for being stuck


class Terminated(_Message):
    """A node of ranks -> launcher: it got SIGTERM, so go on without it, or else drain the engine."""


class Farewell(_Message):
    """Launcher -> node: stop the children and exit."""

    failure: str | None = None


Offer = OfferRanks | OfferWorkers
FromNode = OfferRanks | OfferWorkers | Digests | Spawned | Relayed | Exited | Gone | Pulse | Terminated
ToNode = AskDigests | FilePiece | Spawn | Relayed | Kill | Pulse | Farewell
