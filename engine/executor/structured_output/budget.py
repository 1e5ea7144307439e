"""Grammars are followed on the step loop, so every stream waits for the slowest. A request that is too slow fails."""

import time

_SECONDS_A_TOKEN = 0.025  # a schema needs 0.0001, and a grammar that spells its text letter by letter 0.005
_RESERVE_SECONDS = 1.0

OVERSPENT = (
    f"the grammar is too complex: following it takes over {_SECONDS_A_TOKEN * 1000:.0f} ms a token; "
    "avoid ambiguous rules and very long literals"
)


class Budget:
    """What all the choices of one request may still spend. It is CPU time, so a busy machine does not use it up."""

    def __init__(self) -> None:
        self._seconds = _RESERVE_SECONDS
        self._began = 0.0

    @property
    def is_spent(self) -> bool:
        return self._seconds < 0

    def start(self) -> None:
        self._began = time.thread_time()

    def stop(self, num_tokens: int = 0) -> None:
        """Pay for the work since `start`, which moved a choice on by so many tokens."""
        earned = 0 if self.is_spent else num_tokens * _SECONDS_A_TOKEN
        self._seconds = min(self._seconds + earned - (time.thread_time() - self._began), _RESERVE_SECONDS)
