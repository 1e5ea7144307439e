"""How soon, and how often, something that keeps dying is started again."""

from collections import deque

_WINDOW_SECONDS = 600.0
_LONGEST_WAIT_SECONDS = 30.0


class Backoff:
    """The wait doubles with each restart of the last ten minutes."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._recent: deque[float] = deque()

    def next_wait(self, now: float) -> float | None:
        """Seconds to wait before this restart: none for the first in ten minutes. None: it is one too many."""
        while self._recent and now - self._recent[0] > _WINDOW_SECONDS:
            self._recent.popleft()
        num_earlier = len(self._recent)
        self._recent.append(now)
        if num_earlier >= self._max_restarts:
            return None
        return min(0.25 * 2.0 ** min(num_earlier, 10), _LONGEST_WAIT_SECONDS) if num_earlier else 0.0
