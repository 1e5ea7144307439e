"""How long requests wait, as histograms. The scheduler's process sets `now`; nothing here reads a clock."""

from bisect import bisect_left
from collections import Counter
from operator import attrgetter

from tailrace.engine.scheduler.sequence import Sequence
from tailrace.ipc.status import LATENCY_BOUNDS, Histogram

_last_token_at = attrgetter("last_token_at")


class Latencies:
    """Time in the queue, to the first token, between tokens, and to the end, for each sequence."""

    def __init__(self) -> None:
        self.now = 0.0
        names = ("queue", "first_token", "between_tokens", "whole")
        self.histograms = {name: Histogram([0] * (len(LATENCY_BOUNDS) + 1)) for name in names}

    def started(self, sequence: Sequence) -> None:
        self._observe("queue", self.now - sequence.request.arrived_at)

    def got_tokens(self, sequences: list[Sequence]) -> None:
        now = self.now
        # Most got their last token in the same step, so counting equal times leaves few to observe.
        for then, count in Counter(map(_last_token_at, sequences)).items():
            if then is not None:
                self._observe("between_tokens", now - then, count)
        for sequence in sequences:
            if sequence.last_token_at is None:
                self._observe("first_token", now - sequence.request.arrived_at)
            sequence.last_token_at = now

    def finished(self, sequence: Sequence) -> None:
        self._observe("whole", self.now - sequence.request.arrived_at)

    def _observe(self, name: str, seconds: float, count: int = 1) -> None:
        histogram = self.histograms[name]
        histogram.counts[bisect_left(LATENCY_BOUNDS, seconds)] += count
        histogram.sum += seconds * count
