"""Which replica has which request, and the failover when one stops serving.

A request's log is in two places: its scheduler and its worker. When either dies the other makes a new copy, so a
request is never taken from a live scheduler while its worker may lack the log.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from tailrace.ipc.pool import Assign, Placement, RoutingInfo
from tailrace.workers.router.balancer import Balancer
from tailrace.workers.router.replica import Replica

_MAX_SCHEDULER_CRASHES = 3


@dataclass(eq=False, slots=True)
class _Request:
    assign: Assign
    routing: RoutingInfo | None = None  # None until its worker has prepared it
    prepared_at: float = 0.0
    has_moved: bool = False
    has_crashed_elsewhere: bool = False
    num_delivered_at_takeover: int = 0  # when its last worker died
    num_scheduler_crashes: int = 0

    @property
    def has_log_at_worker(self) -> bool:
        """A worker that has sent anything new has read all of the log that the client depends on."""
        return not 0 < self.assign.num_delivered == self.num_delivered_at_takeover


class Placements:
    """`announce` tells a request's worker of the placement that its `Assign` now has."""

    def __init__(self, replicas: list[Replica], announce: Callable[[Assign], None]) -> None:
        self.last_log_id = 0
        self.on_placed: Callable[[Assign], None] = lambda assign: None
        self.on_scheduler_lost: Callable[[int], None] = lambda replica: None
        self._replicas = replicas
        self._announce = announce
        self._balancer = Balancer(len(replicas))
        self._requests: dict[int, _Request] = {}

    @property
    def num_unplaced(self) -> int:
        """They wait for a replica that serves."""
        return sum(each.routing is not None and each.assign.placement is None for each in self._requests.values())

    @property
    def newest_id(self) -> int:
        """Of the open requests, or 0."""
        return next(reversed(self._requests), 0)

    def has_any_up_to(self, request_id: int) -> bool:
        return next(iter(self._requests), math.inf) <= request_id

    def waiting_longer_than(self, seconds: float) -> list[int]:
        """Requests that no replica has had yet. A scheduler limits the wait of those that it has."""
        long_ago = time.monotonic() - seconds
        unplaced = (each for each in self._requests.values() if not (each.assign.placement or each.has_moved))
        routings = (each.routing for each in unplaced if each.routing and each.prepared_at < long_ago)
        return [routing.request_id for routing in routings if not routing.is_background]

    def admit(self, assign: Assign) -> None:
        """With one replica there is nothing to choose, and the worker need not ask."""
        request = self._requests[assign.request_id] = _Request(assign)
        if len(self._replicas) == 1 and self._replicas[0].is_serving:
            request.routing = RoutingInfo(assign.request_id)
            self._place(request, [0])

    def place_prepared(self, routing: RoutingInfo) -> None:
        if (request := self._requests.get(routing.request_id)) and request.routing is None:
            request.routing, request.prepared_at = routing, time.monotonic()
            if serving := self._serving():
                self._place(request, serving)
                self._announce(request.assign)

    def note_takeover(self, assign: Assign) -> None:
        self._requests[assign.request_id].num_delivered_at_takeover = assign.num_delivered

    def release(self, request_id: int, *, is_complete: bool) -> None:
        request = self._requests.pop(request_id)
        if placement := request.assign.placement:
            ledger = self._replicas[placement.replica].ledger
            (ledger.completed if is_complete else ledger.released).append(placement.log_id)
            self._balancer.remove(request_id, placement.replica)

    def forget_cache(self, replica: Replica) -> None:
        self._balancer.forget_cache(replica.index)

    def lose_scheduler(self, replica: Replica, *, has_crashed: bool) -> list[int]:
        """Returns the requests that have been there at too many crashes, and are to be ended."""
        self.forget_cache(replica)
        self.on_scheduler_lost(replica.index)
        culprits = []
        for request_id, request in self._requests.items():
            if (placement := request.assign.placement) and placement.replica == replica.index:
                self._unplace(request, placement)
                self._announce(request.assign)
                request.num_scheduler_crashes += has_crashed
                if request.num_scheduler_crashes >= _MAX_SCHEDULER_CRASHES:
                    culprits.append(request_id)
        return culprits

    def fail_over(self) -> None:
        """Call when a replica has begun or ceased to serve. While none serves, requests stay where they are."""
        if not (serving := self._serving()):
            return
        pinned = {log_id for replica in self._replicas for log_id in replica.pinned}
        for request in self._requests.values():
            if placement := request.assign.placement:
                if placement.replica in serving or placement.log_id in pinned or not request.has_log_at_worker:
                    continue
                self._replicas[placement.replica].ledger.moved.append(placement.log_id)
                self._unplace(request, placement)
            if request.routing is not None:
                self._place(request, serving)
                self._announce(request.assign)

    def _serving(self) -> list[int]:
        return [replica.index for replica in self._replicas if replica.is_serving]

    def _place(self, request: _Request, serving: list[int]) -> None:
        assert request.routing is not None
        replica = self._replicas[serving[0] if len(serving) == 1 else self._balancer.choose(request.routing, serving)]
        self._balancer.add(request.routing, replica.index)
        self.last_log_id += 1
        replica.ledger.admitted.append(self.last_log_id)
        request.assign.placement = Placement(
            self.last_log_id, replica.index, replica.incarnation, request.has_moved, request.has_crashed_elsewhere
        )
        self.on_placed(request.assign)

    def _unplace(self, request: _Request, placement: Placement) -> None:
        self._balancer.remove(request.assign.request_id, placement.replica)
        request.assign.placement, request.has_moved = None, True
        request.has_crashed_elsewhere = placement.log_id in self._replicas[placement.replica].in_crashed_step
