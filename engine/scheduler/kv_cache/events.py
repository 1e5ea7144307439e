"""The latest changes to the prefix cache, and enough to describe the whole of it to a reader that has none."""

from collections import deque
from itertools import islice

from tailrace.ipc.kv_events import Change, Cleared, Removed, Stored

_MAX_CHANGES = 16384


class KvEvents:
    """A reader keeps its place by `cursor`. One that has fallen too far behind is told everything afresh."""

    def __init__(self) -> None:
        self.cursor = 0  # changes ever made
        self._changes: deque[Change] = deque(maxlen=_MAX_CHANGES)
        self._held: dict[bytes, tuple[int, Stored]] = {}

    def store(self, depth: int, stored: Stored) -> None:
        self._held[stored.block_hash] = depth, stored
        self._note(stored)

    def remove(self, block_hash: bytes) -> None:
        if self._held.pop(block_hash, None):
            self._note(Removed(block_hash))

    def clear(self) -> None:
        self._held.clear()
        self._note(Cleared())

    def since(self, cursor: int | None) -> list[Change]:
        if cursor is not None and 0 <= self.cursor - cursor <= len(self._changes):
            return list(islice(reversed(self._changes), self.cursor - cursor))[::-1]
        reachable: dict[bytes | None, Change] = {None: Cleared()}
        for _, stored in sorted(self._held.values(), key=lambda held: held[0]):
            if stored.parent_hash in reachable:
                reachable[stored.block_hash] = stored
        return list(reachable.values())

    def _note(self, change: Change) -> None:
        self._changes.append(change)
        self.cursor += 1
