"""Messages between the router and the workers. Request ids here are the router's, and only ever rise."""

from msgspec import Raw, Struct

from tailrace.ipc.budget import ALLOWANCE_BYTES
from tailrace.ipc.client import End, Head

MAX_SHORT_BODY_BYTES = 8192  # a longer body is prepared off the worker's loop, and reported once it has been
BODY_COPIES = 2  # the router's and the worker's


class _Message(Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    """Worker -> router, first."""


class Welcome(_Message):
    """Router -> worker, once the ranks have said how large their cache is."""

    max_model_len: int


class Join(_Message):
    """Worker -> router, once it can take requests."""

    index: int


class Trial(Struct, frozen=True, array_like=True):
    """The request may have killed its last worker, so at first its plugins run while no other request's do."""

    patience_seconds: float  # how long all the suspects together may take to come as far as before
    linger_seconds: float  # how long its turn lasts after it has come as far as before


class Placement(Struct, frozen=True, array_like=True):
    """The scheduler that a request is to be submitted to, and the id of its log there."""

    log_id: int
    replica: int = 0
    incarnation: int = 0  # that the scheduler began with
    has_moved: bool = False
    has_crashed_elsewhere: bool = False  # both as in `Submit`


class RoutingInfo(Struct, frozen=True, array_like=True):
    """A request that has no placement is prepared, and this is what the choice of a replica depends on."""

    request_id: int
    num_choices: int = 1
    prefixes: list[int] = []  # see `workers.prefixes`
    is_background: bool = False


class Placed(_Message):
    """Router -> worker: the answer to `RoutingInfo`, and again whenever the request moves to another scheduler."""

    request_id: int
    placement: Placement | None  # None: its scheduler has died, and another `Placed` will follow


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
    num_granted_bytes: int = ALLOWANCE_BYTES  # of memory, for all that it holds
    trial: Trial | None = None
    placement: Placement | None = None


class Cancel(_Message):
    """Router -> worker: the request has ended; drop it without a word."""

    request_id: int


class Adapters(_Message):
    """Router -> worker, ahead of any request that is admitted after they have changed."""

    folders: dict[str, str]  # of the LoRA adapters that are loaded, by name


class Claim(Struct, frozen=True, array_like=True):
    """The request is about to hold this much memory in all. If there is no room, the router ends it or a larger one."""

    request_id: int
    num_bytes: int
    is_for_output: bool = False  # the worker awaits no `Grant`


class Grant(_Message):
    """Router -> worker: the answer to a `Claim`."""

    request_id: int
    num_bytes: int


class Summary(Struct, frozen=True, array_like=True):
    """What only its worker knows of a request. If `Settings.reports_requests`: when it is prepared, and at its end."""

    request_id: int
    response_id: str
    generated_tokens: int | None = None  # up to any stop string, beyond which the scheduler goes on a little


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
    claims: list[Claim] = []
    to_place: list[RoutingInfo] = []
    summaries: list[Summary] = []


ToWorker = Welcome | Assign | Placed | Cancel | Grant | Adapters
FromWorker = Hello | Join | Output
