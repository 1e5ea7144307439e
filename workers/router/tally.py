"""Adds the schedulers' statuses up. A counter never falls: what a dead scheduler last reported stays in it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from tailrace.ipc.status import Histogram, SchedulerStatus

S = TypeVar("S", bound=Struct)


class Tally:
    """Each replica's latest status, with the counters of its dead schedulers added in."""

    def __init__(self, num_replicas: int) -> None:
        self._earlier = [SchedulerStatus() for _ in range(num_replicas)]  # the counters of each one's dead schedulers
        self._latest = self._earlier[:]

    def note(self, replica: int, status: SchedulerStatus) -> None:
        self._latest[replica] = total([self._earlier[replica], status])

    def forget_scheduler(self, replica: int) -> None:
        last = self._latest[replica]
        counters = SchedulerStatus(totals=last.totals, latencies=last.latencies, lengths=last.lengths)
        self._earlier[replica] = self._latest[replica] = counters

    def of(self, replica: int) -> SchedulerStatus:
        return self._latest[replica]


def total(statuses: Sequence[SchedulerStatus]) -> SchedulerStatus:
    return SchedulerStatus(
        _add_fields([status.requests for status in statuses]),
        _add_fields([status.kv_blocks for status in statuses]),
        _add_fields([status.totals for status in statuses]),
        sum(status.num_logs for status in statuses),
        _add_by_name([status.latencies for status in statuses]),
        _add_by_name([status.lengths for status in statuses]),
    )


def _add_fields(records: Sequence[S]) -> S:
    columns = zip(*map(astuple, records), strict=True)
    return type(records[0])(*(_add_counts(each) if isinstance(each[0], dict) else sum(each) for each in columns))


def _add_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _add_by_name(tables: Sequence[dict[str, Histogram]]) -> dict[str, Histogram]:
    names = {name: None for table in tables for name in table}
    return {name: _add_histograms([table[name] for table in tables if table]) for name in names}


def _add_histograms(histograms: Sequence[Histogram]) -> Histogram:
    buckets = zip(*(histogram.counts for histogram in histograms), strict=True)
    return Histogram([sum(bucket) for bucket in buckets], sum(histogram.sum for histogram in histograms))
