"""The order in which waiting sequences start.

Requests are served as they came, with two exceptions, so that a large one can't keep the others out. One with many
prompts goes to the back after a turn's worth of them. And when there is no room, one that holds more than its share of
the running sequences gives some up.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from tailrace.engine.scheduler.sequence import Request, Sequence

TOKENS_PER_TURN = 8192
_TOKENS_PER_START = 128  # what a sequence counts for besides its uncached tokens, so that a turn has 64 at most
_SMALL_SHARE = 16  # up to here a share is half of what runs: splitting a few choices further would waste their cache


def share_of(num_running: int) -> int:
    """How many of the running sequences one request may keep while another waits."""
    return max(1, min(num_running // 2, max(num_running // 4, _SMALL_SHARE)))


class WaitingQueue:
    """A queue of requests, each with a queue of its own sequences. It passes over those that are not `runnable`."""

    def __init__(self, runnable: Callable[[Iterable[Request]], Iterator[Request]]) -> None:
        self._runnable = runnable
        self._requests: OrderedDict[Request, OrderedDict[Sequence, None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, sequence: Sequence) -> None:
        self._requests.setdefault(sequence.request, OrderedDict())[sequence] = None

    def move_to_front(self, sequence: Sequence) -> None:
        self._requests[sequence.request].move_to_end(sequence, last=False)
        self._requests.move_to_end(sequence.request, last=False)

    def remove(self, sequence: Sequence) -> None:
        sequences = self._requests[sequence.request]
        del sequences[sequence]
        if not sequences:
            del self._requests[sequence.request]

    def first_of(self, request: Request) -> Sequence | None:
        return next(iter(self._requests.get(request, ())), None)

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
            self._requests.move_to_end(request)

    def charge(self, started: Sequence) -> None:
        started.request.num_turn_tokens += _TOKENS_PER_START + started.num_tokens - started.num_cached

    def favour_smaller(self, running: Collection[Sequence]) -> Sequence | None:
        """Call this when there is no room. Returns a running sequence that should make way, if there is one.

        That is the newest of a request above its share. The first of those that have the fewest moves to the front.
        """
        counts, share = Counter(sequence.request for sequence in running), share_of(len(running))
        if max(counts.values(), default=0) <= share:
            return None
        # So many include one with nothing running, if any such waits.
        smaller = min(islice(self._runnable(self), len(counts) + 1), key=counts.__getitem__, default=None)
        if smaller is None or counts[smaller] >= share:
            return None
        self._requests.move_to_end(smaller, last=False)
        [(largest, _)] = counts.most_common(1)
        return next(sequence for sequence in reversed(list(running)) if sequence.request is largest)
