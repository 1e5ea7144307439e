"""Messages between the router and the workers. Request ids here are the router's, and only ever rise."""

from msgspec import Raw, Struct

from tailrace.ipc.client import End, Head

MAX_SHORT_BODY_BYTES = 8192  # a longer body is prepared off the worker's loop, and reported once it has been


class _Message(Struct, tag=True, array_like=True):
    pass


class Join(_Message):
    """Worker -> router, once it can take requests."""

    index: int


class Assign(_Message):
    """Router -> worker: everything that the response depends on, apart from the request's log."""

    request_id: int
    route: str
    body: Raw
    headers: dict[str, str]
    key: str  # unique and fixed at admission: response and tool-call ids are made from it
    created: int  # seconds since 1970
    epoch: int = 0  # rises each time that the request moves to another worker
    num_delivered: int = 0  # events of the log whose output the client already has


class Cancel(_Message):
    """Router -> worker: the request has ended; drop it without a word."""

    request_id: int


class Adapters(_Message):
    """Router -> worker, ahead of any request that is admitted after they have changed."""

    folders: dict[str, str]  # of the LoRA adapters that are loaded, by name


class Load(Struct, frozen=True, array_like=True):
    num_open: int = 0  # requests that the worker still holds
    lag_seconds: float = 0.0
    cpu_seconds: float = 0.0


class Output(_Message):
    """Worker -> router, one a step. `data[i]` brings request `ids[i]` up to `num_events[i]` events of its log."""

    heads: list[Head] = []
    ids: list[int] = []
    num_events: list[int] = []
    data: list[bytes] = []
    ends: list[End] = []
    load: Load = Load()
    prepared: list[int] = []  # requests that were being prepared off the loop, and are now with the scheduler


ToWorker = Assign | Cancel | Adapters
FromWorker = Join | Output
