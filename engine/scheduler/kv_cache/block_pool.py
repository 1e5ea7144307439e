"""KV block ownership, and the prefix cache.

A block is held by sequences, or idle with a reusable prefix in it, or empty; never two of these. Idle blocks count as
free, and the one idle longest is taken first. Block numbers are handed out lowest first and emptied blocks are reused
before new ones, so that a cache's memory is touched only as far as it is needed.
"""

from collections import OrderedDict
from collections.abc import Iterable

from tailrace.engine.scheduler.kv_cache.events import KvEvents


class BlockPool:
    """Counts each block's holders, and finds full blocks by their hashes."""

    def __init__(self, num_blocks: int, max_idle: int | None = None, kv_events: KvEvents | None = None) -> None:
        self.kv_events = kv_events
        self.reset(num_blocks, max_idle)

    def reset(self, num_blocks: int, max_idle: int | None) -> None:
        """Start empty. No block may be held."""
        if self.kv_events:
            self.kv_events.clear()
        self.num_blocks = num_blocks
        self._max_idle = num_blocks if max_idle is None else max_idle
        self._num_ever_used = 0
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._block_with: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest prefix of these."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_with.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, num_new: int, shared: list[int]) -> list[int] | None:
        """Hold the `shared` blocks, and `num_new` more after them. None: they don't fit, and nothing has changed."""
        if num_new + sum(block in self._idle for block in shared) > self.num_free:
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        new = [self._next_free() for _ in range(num_new)]
        self._holders.update(dict.fromkeys(new, 1))
        return shared + new

    def publish(self, block: int, block_hash: bytes) -> bool:
        """The block is full of computed, verified tokens, and is written no more. False if another holds the same."""
        if block_hash in self._block_with:
            return False
        self._block_with[block_hash], self._hash_of[block] = block, block_hash
        return True

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        for table in (self._idle, self._block_with, self._hash_of):
            table.clear()
        if self.kv_events:
            self.kv_events.clear()

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # the last is evicted first, as it is of no use without those before it
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def _next_free(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._num_ever_used < self.num_blocks and len(self._idle) <= self._max_idle:
            self._num_ever_used += 1
            return self._num_ever_used - 1
        block, _ = self._idle.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_with[block_hash]
        if self.kv_events:
            self.kv_events.remove(block_hash)
        return block
