"""The order in which waiting sequences start.

Requests are served by priority, and those of one priority as they came, with two exceptions, so that a large one can't
keep the others out. One with many prompts goes to the back after a turn's worth of them. And when there is no room, one
that holds more than its share of the running sequences gives some up.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Reversible
from itertools import chain, islice, takewhile

from tailrace.engine.scheduler.sequence import Request, Sequence

TOKENS_PER_TURN = 8192
_TOKENS_PER_START = 128  # what a sequence counts for besides its uncached tokens, so that a turn has 64 at most
_IDLE_CANDIDATES = 16  # how many requests with nothing running are considered for a slot that is given up
_SMALL_SHARE = 16  # up to here a share is half of what runs: splitting a few choices further would waste their cache


def share_of(num_running: int) -> int:
    """How many of the running sequences one request may keep while another waits."""
    return max(1, min(num_running // 2, max(num_running // 4, _SMALL_SHARE)))


class WaitingQueue:
    """A queue of requests for each priority, each request with a queue of its own sequences.

    It passes over those that are not `runnable`.
    """

    def __init__(self, runnable: Callable[[Iterable[Request]], Iterator[Request]]) -> None:
        self._runnable = runnable
        self._requests: dict[Request, OrderedDict[Sequence, None]] = {}
        self._queues: dict[int, OrderedDict[Request, None]] = {}  # by priority
        self._priorities: list[int] = []  # of those, sorted

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(map(self._queues.__getitem__, self._priorities))

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.priority not in self._queues:
            self._queues[request.priority] = OrderedDict()
            insort(self._priorities, request.priority)
        self._queues[request.priority][request] = None
        self._requests.setdefault(request, OrderedDict())[sequence] = None

    def move_to_front(self, sequence: Sequence) -> None:
        request = sequence.request
        self._requests[request].move_to_end(sequence, last=False)
        self._queues[request.priority].move_to_end(request, last=False)

    def remove(self, sequence: Sequence) -> None:
        request = sequence.request
        del self._requests[request][sequence]
        if not self._requests[request]:
            del self._requests[request], self._queues[request.priority][request]
        if not self._queues[request.priority]:
            del self._queues[request.priority]
            self._priorities.remove(request.priority)

    def first_of(self, request: Request) -> Sequence | None:
        return next(iter(self._requests.get(request, ())), None)

    def outranks(self, request: Request) -> bool:
        """Whether one that could start has a lower priority number."""
        if not self._priorities or self._priorities[0] >= request.priority:
            return False
        return next(self._runnable(self), request).priority < request.priority

    def first(self) -> Sequence | None:
        """A turn ends only ahead of a new prompt, so a prompt's samples start while its blocks are still cached."""
        while request := next(self._runnable(self), None):
            sequence = next(iter(self._requests[request]))
            if request.num_turn_tokens < TOKENS_PER_TURN or not sequence.leads:
                return sequence
            self.end_turn(request)
        return None

    def end_turn(self, request: Request) -> None:
        request.num_turn_tokens = 0
        if request in self._requests:
            self._queues[request.priority].move_to_end(request)

    def charge(self, started: Sequence) -> None:
        started.request.num_turn_tokens += _TOKENS_PER_START + started.num_tokens - started.num_cached

    def make_way(self, blocked: Request, running: Reversible[Sequence]) -> list[Sequence]:
        """Call this when the first has no room. Returns the running sequences that should give up theirs.

        Those are the least urgent, one for each sequence that waits and is more urgent. If there are none, it may be
        the newest of an equal that is above its share; the equal that has the fewest running then comes next.
        """
        waiting = (request for request in self._runnable(self) for _ in self._requests[request])
        pairs = zip(reversed(running), waiting, strict=False)
        if outranked := list(takewhile(lambda pair: pair[0].request.priority > pair[1].priority, pairs)):
            return [sequence for sequence, _ in outranked]
        running = [sequence for sequence in running if sequence.request.priority == blocked.priority]
        counts, share = Counter(sequence.request for sequence in running), share_of(len(running))
        if max(counts.values(), default=0) <= share:
            return []
        equals = takewhile(lambda request: request.priority == blocked.priority, self._runnable(self))
        # Large requests of short choices have nothing running every other step, so a tie goes to the smallest.
        candidates = islice(equals, len(counts) + _IDLE_CANDIDATES)
        smaller = min(candidates, key=lambda request: (counts[request], len(self._requests[request])), default=None)
        if smaller is None or counts[smaller] >= share:
            return []
        self._queues[smaller.priority].move_to_end(smaller, last=False)
        [(largest, _)] = counts.most_common(1)
        return [next(sequence for sequence in reversed(running) if sequence.request is largest)]
