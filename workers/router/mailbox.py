"""What waits to be sent to each client, in order, and what becomes of a client that does not read it."""

import logging
from collections import Counter, deque
from collections.abc import Callable

from tailrace.ipc.budget import transit_limit
from tailrace.ipc.client import Chunks, Error
from tailrace.ipc.codec import encode
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Sent
from tailrace.workers.router.budget import Budget

log = logging.getLogger(__name__)
UNREAD = Error(408, "the client left its responses unread")
_GONE = Error(499, "the client has gone")
_STALLED_BEATS = 40  # a gateway that has read nothing for so long has been replaced already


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


class Mailboxes:
    """One for each client that is owed anything. The requests of one that has gone or fallen behind are ended."""

    def __init__(
        self,
        settings: Settings,
        budget: Budget,
        send: Callable[[bytes, bytes], Sent],
        end_request: Callable[[int, Error], None],
    ) -> None:
        self.due: set[Mailbox] = set()  # those with something for the next `flush`
        self._settings, self._budget, self._send, self._end_request = settings, budget, send, end_request
        self._by_peer: dict[bytes, Mailbox] = {}
        self._stalled: dict[Mailbox, int] = {}  # each with its number of beats since, the longest stalled first
        self._num_commands: Counter[bytes] = Counter()  # that are yet to be answered, by client

    def of(self, peer: bytes) -> Mailbox:
        """It is due, since the caller is likely to post to it."""
        mailbox = self._by_peer.get(peer) or self._by_peer.setdefault(peer, Mailbox(peer))
        self.due.add(mailbox)
        return mailbox

    def expect_answer(self, peer: bytes) -> None:
        """A command may take minutes, and without heartbeats the client would take the engine for dead."""
        self._num_commands[peer] += 1

    def answer(self, peer: bytes, message: object) -> None:
        self._num_commands -= Counter([peer])
        self.of(peer).post(message)

    def send_heartbeats(self) -> None:
        """They also find the clients that have gone, which ZeroMQ reports only on a send."""
        for mailbox in self._by_peer.values():
            if not mailbox.num_unsent_bytes:
                mailbox.post(Chunks())
                self.due.add(mailbox)

    def drop_stalled(self) -> None:
        """Call at each beat. While too much is unread, the clients that have been stalled longest are given up."""
        excess = self._budget.num_unread - transit_limit(self._settings.request_memory_bytes)
        for mailbox, num_beats in list(self._stalled.items()):
            self._stalled[mailbox] += 1
            if excess > 0 and num_beats >= _STALLED_BEATS:
                log.warning("a client has stalled: %d bytes for it are dropped", mailbox.num_unsent_bytes)
                excess -= mailbox.num_unsent_bytes
                self._end_requests(mailbox, UNREAD)
                self._forget(mailbox)

    def flush(self) -> None:
        due, self.due = self.due, set()
        for mailbox in due:
            self._deliver(mailbox)
        if self._stalled or self._budget.num_unread:
            self._budget.num_unread = sum(mailbox.num_unsent_bytes for mailbox in self._stalled)

    def _deliver(self, mailbox: Mailbox) -> None:
        limit = self._settings.max_unread_bytes
        num_behind = mailbox.num_unsent_bytes  # without the new output, or one large response would pass the limit
        outcome = mailbox.deliver(self._send)
        is_behind = outcome is Sent.FULL and num_behind > limit
        is_flooding = is_behind and mailbox.num_unsent_bytes > 8 * limit
        if outcome is Sent.GONE:
            self._end_requests(mailbox, _GONE)
        elif is_behind:
            self._end_requests(mailbox, Error(408, f"the client left more than {limit} bytes unread"))
        if is_flooding:
            log.warning("a client sends but does not read: %d bytes for it are dropped", mailbox.num_unsent_bytes)
        if outcome is Sent.FULL and not is_flooding:
            self.due.add(mailbox)
            self._stalled.setdefault(mailbox, 0)
        elif mailbox.request_ids or (outcome is Sent.QUEUED and mailbox.peer in self._num_commands):
            self._stalled.pop(mailbox, None)
        else:
            self._forget(mailbox)

    def _end_requests(self, mailbox: Mailbox, error: Error) -> None:
        for request_id in list(mailbox.request_ids.values()):
            self._end_request(request_id, error)

    def _forget(self, mailbox: Mailbox) -> None:
        self.due.discard(mailbox)
        self._stalled.pop(mailbox, None)
        del self._by_peer[mailbox.peer]
