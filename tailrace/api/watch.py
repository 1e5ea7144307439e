"""How a client learns that its engine is gone: the connection breaks, or the router's heartbeats stop.

Silence is counted in ticks of our own loop, never in seconds. A process that was suspended, or whose threads were
starved, makes few ticks, and reads what has arrived between any two.
"""

import asyncio
from collections.abc import Callable
from queue import SimpleQueue

from tailrace.connection import Connection
from tailrace.ipc.client import HEARTBEAT_SECONDS
from tailrace.ipc.control import Address

_TICK_SECONDS = HEARTBEAT_SECONDS / 4
_SILENT_TICKS = 28


class WatchedConnection(Connection):
    """Calls `on_loss` with the reason when the engine disconnects or falls silent while an answer is awaited."""

    def __init__(self, address: Address, on_loss: Callable[[str], None]) -> None:
        super().__init__(address)
        self._watch = self._link.link.watch()
        self._address = address
        self._on_loss = on_loss
        # An engine that restarts at once sends heartbeats too, but has never heard of the requests that are open.
        self._changes: SimpleQueue[bool] = SimpleQueue()
        self._watch.on_change = self._changes.put
        self._has_broken = False
        self._num_heard = 0
        self._num_silent_ticks = 0
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def silence(self) -> str:
        return f"no engine answers at {self._address.url}"

    def close(self) -> None:
        self._timer.cancel()
        super().close()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        if self._has_broken:  # at the last tick: what the engine sent before it went has been read by now
            self._on_loss(f"the connection to the engine at {self._address.url} is lost")
        self._has_broken = False
        while not self._changes.empty():
            if not self._changes.get():
                self._has_broken = self.is_waiting
        is_held_up = self._watch.is_in_transit  # heartbeats wait behind a large message
        is_silent = self.is_waiting and self.num_messages == self._num_heard and not is_held_up
        self._num_heard = self.num_messages
        self._num_silent_ticks = self._num_silent_ticks + 1 if is_silent else 0
        if self._num_silent_ticks >= _SILENT_TICKS:
            self._on_loss(self.silence())
