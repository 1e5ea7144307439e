"""The scheduler's view of the current set of ranks."""

from collections.abc import Callable

from tailrace.ipc.codec import encode
from tailrace.ipc.plans import Capacity, RankHello, ToRank


class Ranks:
    def __init__(self, size: int, send: Callable[[bytes, bytes], object]) -> None:
        self.incarnation = 0
        self.capacity: Capacity | None = None  # of the incarnation that is ready; None while there is none
        self.size = size
        self._send = send
        self._peers: dict[int, bytes] = {}

    def greet(self, peer: bytes, hello: RankHello) -> bool:
        """True when that completes the set."""
        self._peers[hello.rank] = peer
        if len(self._peers) == self.size:
            self.capacity = hello.capacity
        return self.capacity is not None

    def replace(self, incarnation: int) -> None:
        self.incarnation, self.capacity, self._peers = incarnation, None, {}

    def tell_all(self, message: ToRank) -> None:
        frame = encode(message)
        for peer in self._peers.values():
            self._send(peer, frame)  # if one has just died, the launcher is about to say so

    def tell_first(self, message: ToRank) -> None:
        if self.capacity is not None:
            self._send(self._peers[0], encode(message))
