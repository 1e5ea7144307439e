"""Messages to and from the scheduler, which keeps each request's event log.

A log holds one `Started`, then `Tokens` or `Pooled` until every choice has finished; or `Failed`, at any point.
`WeightVersion` may come at any point after `Started`.
Every worker that a request is given to reads the same events in the same order. It keeps a copy, for the
scheduler that the request may have to go on with. A `request_id` here is the id of the log: see `replicas`.

Most events are plain: one more token for a request's only choice, with no finish and no logprobs. No object is made
for such a `Tokens`. It is a row of `TokenColumns` on the wire, and a number in a run in the log.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.generation import Failure, Finish, Logprob, Prompt, Sampling
from tailrace.ipc.token_ids import TokenIds, pack


class _Event(Struct, array_like=True, gc=False):
    request_id: int


class Started(_Event, tag=0):
    seed: int
    adapter_id: int | None = None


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

    num_events: int
    num_tokens: int
    data: bytes


Event = Started | Tokens | Pooled | WeightVersion | Failed | PackedEvents


class TokenColumns(Struct, tag=101, array_like=True, gc=False):
    """A plain event a row. A request has several rows if several steps are sent together."""

    request_ids: list[int]
    token_ids: list[int]


class _Run(Struct, tag=102, array_like=True, gc=False):
    """Plain events of one request, a token each."""

    token_ids: TokenIds


_decode_entries = Decoder[list[Event | _Run]](list[Event | _Run]).decode


class EventLog:
    """The older events are packed, at a tenth of the size: as objects one takes 200 bytes, or 9 KB with logprobs.

    A plain event is added by appending its token to `run`, which is always the same array.
    """

    __slots__ = ("_entries", "_entries_per_pack", "_num_before_run", "_num_packed", "_packed", "_request_id", "run")

    def __init__(self, entries_per_pack: int) -> None:
        self.run = pack()
        self._entries_per_pack = entries_per_pack
        self._packed: list[PackedEvents] = []
        self._entries: list[Event | _Run] = []  # between those and `run`
        self._num_packed = self._num_before_run = 0  # events

    def __len__(self) -> int:
        return self._num_before_run + len(self.run)

    def __iter__(self) -> Iterator[Event]:
        return unpacked(self.pack())

    def append(self, event: Event) -> None:
        """The event may still be filled in, until the next is appended or the log is read."""
        self._request_id = event.request_id
        if type(event) is PackedEvents:
            self.pack().append(event)
            self._num_packed = self._num_before_run = self._num_packed + event.num_events
            return
        if len(self._entries) >= self._entries_per_pack:
            self.pack()
        elif self.run:
            self._close_run()
        self._entries.append(event)
        self._num_before_run += 1

    def pack(self) -> list[PackedEvents]:
        """Returns the whole log."""
        if self.run:
            self._close_run()
        if entries := self._entries:
            num_tokens = sum([len(entry.token_ids) for entry in entries if isinstance(entry, (Tokens, _Run))])
            self._packed.append(
                PackedEvents(self._request_id, len(self) - self._num_packed, num_tokens, encode(entries))
            )
            self._num_packed, self._entries = len(self), []
        return self._packed

    def _close_run(self) -> None:
        self._entries.append(_Run(self.run[:]))
        self._num_before_run += len(self.run)
        del self.run[:]


def unpacked(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        for entry in _decode_entries(event.data) if isinstance(event, PackedEvents) else [event]:
            if isinstance(entry, _Run):
                yield from (Tokens(event.request_id, 0, [token_id]) for token_id in entry.token_ids)
            else:
                yield entry


class _Message(Struct, tag=True, array_like=True):
    pass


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
    num_delivered: int = 0  # events whose output the client has: a log that is shorter cannot be gone on with
    has_moved: bool = False  # from a replica that died
    has_crashed_elsewhere: bool = False  # that replica's ranks crashed while they ran it
    log: list[PackedEvents] = []  # as far as the worker had it from there
    stopped_choices: list[int] = []  # by a stop string
    priority: int = 0  # see `priority`
    router_id: int = 0  # the request's own, which tells whether it arrived before a pause


class StopChoice(_Message):
    """Worker -> scheduler: a stop string has matched."""

    request_id: int
    choice: int


class Events(_Message):
    """Scheduler -> worker, one a step."""

    events: list[Event | TokenColumns]
    sent_at: float = 0.0  # seconds since 1970


ToScheduler = Submit | StopChoice
