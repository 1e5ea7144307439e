"""What waits to be sent to one client, in order."""

from collections import deque
from collections.abc import Callable

from tailrace.ipc.client import Chunks
from tailrace.ipc.codec import encode
from tailrace.ipc.sockets import Sent


class Mailbox:
    """One client's open requests, and the messages that its connection has not yet taken."""

    def __init__(self, peer: bytes) -> None:
        self.peer = peer
        self.request_ids: dict[int, int] = {}  # the router's, by the client's own
        self.chunks = Chunks([], [], [], [])  # being gathered
        self.num_unsent_bytes = 0
        self._frames: deque[bytes] = deque()

    def post(self, message: object) -> None:
        frame = encode(message)
        self._frames.append(frame)
        self.num_unsent_bytes += len(frame)

    def deliver(self, send: Callable[[bytes, bytes], Sent]) -> Sent:
        """Send as much as the client's connection takes."""
        if self.chunks.ids or self.chunks.heads or self.chunks.ends:
            self.post(self.chunks)
            self.chunks = Chunks([], [], [], [])
        while self._frames:
            if (outcome := send(self.peer, self._frames[0])) is not Sent.QUEUED:
                return outcome
            self.num_unsent_bytes -= len(self._frames.popleft())
        return Sent.QUEUED
