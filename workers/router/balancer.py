"""Chooses a replica: the one that has seen most of the prompt, unless it is much busier than another.

What a replica has seen is a guess at what its prefix cache holds, and a wrong guess costs only time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tailrace.ipc.lru import LruCache
from tailrace.ipc.pool import RoutingInfo
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.workers.prefixes import prefix_lengths

_MAX_PREFIXES = 2**17  # over all replicas, which takes some 30 MB
_MUCH_BUSIER = 1.25  # times as many choices as the idlest replica has,
_SLACK = 8  # and this many more
_LENGTHS = list(prefix_lengths(2**31))


@dataclass(eq=False)
class _Load:
    seen: LruCache[int, tuple[int, bool]]  # by prefix: the last request that had it, and whether as its longest
    requests: dict[int, tuple[int, bool]] = field(default_factory=dict)  # the open ones: choices, and `is_background`
    num_choices: Counter[bool] = field(default_factory=Counter)  # by `is_background`
    last_request_id: int = 0

    def ahead_of(self, routing: RoutingInfo) -> int:
        """The choices that it would compete with. Those in the background make way for any other."""
        return self.num_choices.total() if routing.is_background else self.num_choices[False]


@dataclass(frozen=True, slots=True)
class _Match:
    num_tokens: int = 0
    is_in_use: bool = False  # an open request has that prefix too
    is_whole_prompt: bool = False  # of an earlier request, whose answer is then likely to be cached as well


class Balancer:
    """Counts each replica's open choices, and remembers the prefixes that were sent there."""

    def __init__(self, num_replicas: int) -> None:
        self._loads = [_Load(LruCache(_MAX_PREFIXES // num_replicas)) for _ in range(num_replicas)]

    def choose(self, routing: RoutingInfo, replicas: Sequence[int]) -> int:
        loads, matches = self._loads, {replica: self._match(routing, replica) for replica in replicas}
        by_load = sorted(
            replicas, key=lambda replica: (loads[replica].ahead_of(routing), loads[replica].last_request_id)
        )
        idlest, warmest = by_load[0], max(by_load, key=lambda replica: matches[replica].num_tokens)
        match = matches[warmest]
        if match.num_tokens < matches[idlest].num_tokens + TOKENS_PER_BLOCK and not match.is_whole_prompt:
            return idlest
        # A conversation's turn comes after the last has ended. A prefix that is in use is common to many, such as a
        # system prompt, and is worth computing on a second replica as soon as that one has less to do.
        most = _MUCH_BUSIER * loads[idlest].ahead_of(routing) + (0 if match.is_in_use else _SLACK)
        return warmest if loads[warmest].ahead_of(routing) <= most else idlest

    def add(self, routing: RoutingInfo, replica: int) -> None:
        load = self._loads[replica]
        load.requests[routing.request_id] = routing.num_choices, routing.is_background
        load.last_request_id = routing.request_id
        load.num_choices[routing.is_background] += routing.num_choices
        longest, shorter = (routing.request_id, True), (routing.request_id, False)
        for depth, prefix in enumerate(reversed(routing.prefixes)):  # so that the shortest are evicted last
            load.seen.put(prefix, shorter if depth else longest, 1)

    def remove(self, request_id: int, replica: int) -> None:
        num_choices, is_background = self._loads[replica].requests.pop(request_id)
        self._loads[replica].num_choices[is_background] -= num_choices

    def forget_cache(self, replica: int) -> None:
        load = self._loads[replica]
        load.seen = LruCache(load.seen.max_bytes)

    def _match(self, routing: RoutingInfo, replica: int) -> _Match:
        load = self._loads[replica]
        for depth in reversed(range(len(routing.prefixes))):
            if routing.prefixes[depth] in load.seen and (last := load.seen.get(routing.prefixes[depth])):
                return _Match(_LENGTHS[depth], last[0] in load.requests, last[1])
        return _Match()
