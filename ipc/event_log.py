"""Messages to and from the scheduler, which keeps each request's event log.

A log holds one `Started`, then `Tokens` or `Pooled` until every choice has finished; or `Failed`, at any point.
`WeightVersion` may come at any point after `Started`.
Every worker that a request is given to reads the same events in the same order.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.commands import SchedulerCommand
from tailrace.ipc.generation import Failure, Finish, Logprob, Prompt, Sampling


class _Event(Struct, array_like=True, gc=False):
    request_id: int


class Started(_Event, tag=0):
    seed: int


class Tokens(_Event, tag=1):
    """What one step gave one choice: any number of tokens, cut at the one that finishes it."""

    choice: int
    token_ids: list[int]
    finish: Finish | None = None
    logprobs: list[Logprob] | None = None
    num_cached_tokens: int = 0  # of the prompt; on the first event of the prompt's first choice
    prompt_logprobs: list[Logprob] | None = None  # likewise; from the prompt's second token on


class Pooled(_Event, tag=3):
    """All that a model which pools gives one prompt: a vector or a score, as little-endian float32."""

    choice: int
    data: bytes


class WeightVersion(_Event, tag=4):
    """The events after this one come from these weights, and those before the first from `LAUNCH_VERSION`."""

    version: str


class Failed(_Event, tag=2):
    failure: Failure


class PackedEvents(_Event, tag=100):
    """A run of events, encoded. A worker that takes a request over gets its log like this, to decode as it reads."""

    num_tokens: int
    data: bytes


Event = Started | Tokens | Pooled | WeightVersion | Failed | PackedEvents
_decode_events = Decoder[list[Event]](list[Event]).decode


def pack_events(events: list[Event]) -> PackedEvents:
    num_tokens = sum([len(event.token_ids) for event in events if type(event) is Tokens])
    return PackedEvents(events[0].request_id, num_tokens, encode(events))


def unpacked(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield from _decode_events(event.data) if isinstance(event, PackedEvents) else [event]


class _Message(Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    """Worker -> scheduler, first."""


class Welcome(_Message):
    """Scheduler -> worker, once the ranks have said how large their cache is."""

    max_model_len: int


class Submit(_Message):
    """Worker -> scheduler: start the request, or, if it has a log already, send that log from its beginning.

    Choice `p * n + i` is sample `i` of prompt `p`.
    """

    request_id: int
    epoch: int
    prompts: list[Prompt]
    n: int
    sampling: Sampling
    cache_salt: str | None = None
    is_kv_producer: bool = False  # hold the first prompt's blocks for another engine to fetch
    kv_producer: str | None = None  # fetch them from this peer, which is on the operator's list
    adapter: str | None = None  # a LoRA adapter's name; the request fails with 404 if none is loaded under it


class StopChoice(_Message):
    """Worker -> scheduler: a stop string has matched."""

    request_id: int
    choice: int


class Events(_Message):
    """Scheduler -> worker, one a step."""

    events: list[Event]
    sent_at: float = 0.0  # seconds since 1970


class Ledger(_Message):
    """Router -> scheduler: the requests admitted and ended since the last one. Only this frees a log."""

    admitted: list[int] = []
    released: list[int] = []


class CommandForScheduler(_Message):
    """Router -> scheduler, which answers with a `SchedulerResult`."""

    command: SchedulerCommand


ToScheduler = Hello | Submit | StopChoice | Ledger | CommandForScheduler
ToWorker = Welcome | Events
