"""The one budget: how much memory each open request holds, over all processes, as the workers claim it."""

from tailrace.ipc.budget import admission_limit, counted


class Budget:
    """Only what a request holds beyond its allowance is counted, so a small one is never refused or ended."""

    def __init__(self, num_bytes: int) -> None:
        self.num_used = 0
        self.num_unread = 0  # bytes of responses that wait for clients that have stalled
        self._limit = num_bytes
        self._held: dict[int, int] = {}  # by request
        self._background: set[int] = set()
        self._num_used_in_background = 0

    @property
    def num_background_requests(self) -> int:
        return len(self._background)

    def admit(self, request_id: int, num_bytes: int, *, is_background: bool = False) -> bool:
        """Lets a request that has not begun hold this much in all, if there is room.

        Work in the background leaves half of the room to the others, unless a single request of it needs more.
        """
        held, room = self._held.get(request_id, 0), admission_limit(self._limit)
        if (more := counted(num_bytes) - held) > 0:
            has_company = is_background and self._num_used_in_background > held
            if has_company and self._num_used_in_background + more > room // 2:
                return False
            if self.num_used + self.num_unread + more > room:
                return False
        if is_background:
            self._background.add(request_id)
        self.grow(request_id, num_bytes)
        return True

    def grow(self, request_id: int, num_bytes: int) -> None:
        if (more := counted(num_bytes) - self._held.get(request_id, 0)) > 0:
            self._held[request_id] = counted(num_bytes)
            self.num_used += more
            if request_id in self._background:
                self._num_used_in_background += more

    def release(self, request_id: int) -> None:
        self.num_used -= (held := self._held.pop(request_id, 0))
        if request_id in self._background:
            self._background.remove(request_id)
            self._num_used_in_background -= held

    def to_end(self) -> int | None:
        """The request that has to go, if output has grown past the budget.

        It is the newest of the largest. Were it simply the largest, two that are sent again could end each other
        for ever.
        """
        if self.num_used <= self._limit:
            return None
        most = max(self._held.values())
        return max(request_id for request_id, num_bytes in self._held.items() if 2 * num_bytes >= most)
