"""The bytes that a gateway holds for its clients: bodies that are still arriving, and responses that are still unread.

Together they have a limit. When it is reached, the connections that have held bytes for longest are cut, so clients
that stall can't keep the room from those that don't.
"""

import time
from collections.abc import Callable

from tailrace.ipc.budget import counted, transit_limit
from tailrace.ipc.settings import Settings

_GRACE_SECONDS = 2.0  # a client that has held its bytes for less may be quick, and one of a burst


class Transit:
    """One gateway's share."""

    def __init__(self, settings: Settings) -> None:
        num_gateways = (settings.api_server_count or 1) + (settings.grpc_port is not None)
        self.limit = max(transit_limit(settings.request_memory_bytes) // num_gateways, settings.max_request_bytes)
        self.num_bytes = 0
        self._holdings: dict[Holding, float] = {}  # each with the time since when it is counted, the earliest first

    def count(self, holding: "Holding", num_bytes: int) -> None:
        self.num_bytes += num_bytes - holding.num_counted
        holding.num_counted = num_bytes
        if num_bytes:
            self._holdings.setdefault(holding, time.monotonic())
        else:
            self._holdings.pop(holding, None)

    def make_room(self, spared: "Holding") -> None:
        """At twice the limit there is no grace: responses can't be refused once they have come."""
        while self.num_bytes > self.limit:
            oldest = next((holding for holding in self._holdings if holding is not spared), None)
            if oldest is None:
                return
            if time.monotonic() - self._holdings[oldest] < _GRACE_SECONDS and self.num_bytes <= 2 * self.limit:
                return
            oldest.close()
            oldest.cut()


class Holding:
    """What is held for one request. `cut` ends its connection at once, and so frees that."""

    __slots__ = ("_is_closed", "_transit", "cut", "num_counted")

    def __init__(self, transit: Transit, cut: Callable[[], object]) -> None:
        self.cut = cut
        self.num_counted = 0
        self._transit = transit
        self._is_closed = False

    def hold(self, num_bytes: int) -> bool:
        """This much is held now. False if that passes the limit, even with the slow clients cut."""
        num_counted, transit = counted(num_bytes), self._transit
        if self._is_closed or num_counted == self.num_counted:
            return True
        transit.count(self, num_counted)
        transit.make_room(self)
        return transit.num_bytes <= transit.limit

    def close(self) -> None:
        self._transit.count(self, 0)
        self._is_closed = True
