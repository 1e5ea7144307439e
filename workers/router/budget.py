"""The one budget: how much memory each open request holds, over all processes, as the workers claim it."""

from tailrace.ipc.budget import admission_limit, counted


class Budget:
    """Only what a request holds beyond its allowance is counted, so a small one is never refused or ended."""

    def __init__(self, num_bytes: int) -> None:
        self.num_used = 0
        self.num_unread = 0  # bytes of responses that wait for clients that have stalled
        self._limit = num_bytes
        self._held: dict[int, int] = {}  # by request

    def admit(self, request_id: int, num_bytes: int) -> bool:
        """Lets a request that has not begun hold this much in all, if there is room."""
        more = counted(num_bytes) - self._held.get(request_id, 0)
        if more > 0 and self.num_used + self.num_unread + more > admission_limit(self._limit):
            return False
        self.grow(request_id, num_bytes)
        return True

    def grow(self, request_id: int, num_bytes: int) -> None:
        if (more := counted(num_bytes) - self._held.get(request_id, 0)) > 0:
            self._held[request_id] = counted(num_bytes)
            self.num_used += more

    def release(self, request_id: int) -> None:
        self.num_used -= self._held.pop(request_id, 0)

    def to_end(self) -> int | None:
        """The request that has to go, if output has grown past the budget.

        It is the newest of the largest. Were it simply the largest, two that are sent again could end each other
        for ever.
        """
        if self.num_used <= self._limit:
            return None
        most = max(self._held.values())
        return max(request_id for request_id, num_bytes in self._held.items() if 2 * num_bytes >= most)
