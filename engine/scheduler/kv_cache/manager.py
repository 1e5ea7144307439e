"""The only code that takes, shares, publishes or frees KV blocks.

The batcher speaks to it in tokens, and never sees a block: how tokens are laid out in the cache is decided here alone.
KV transfer, whose messages name blocks, may read an allocation's through `block_ids`.
"""

from dataclasses import dataclass

from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.engine.scheduler.kv_cache.events import KvEvents
from tailrace.engine.scheduler.kv_cache.hashes import BlockHashes
from tailrace.ipc.kv_events import Change, Stored
from tailrace.ipc.plans import Capacity, Plan, blocks_for
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.status import BlockCounts


def reusable_blocks(num_tokens: int) -> int:
    """How many can come from a cache. The last token is always computed, since the next is drawn from its logits."""
    return (num_tokens - 1) // TOKENS_PER_BLOCK


@dataclass(eq=False, slots=True)
class Allocation:
    """One holder's part of the cache. Only the manager writes to it.

    `room` and `commit_at` let the batcher skip a call to the manager in the many steps that need none.
    """

    _hashes: BlockHashes
    _blocks: list[int]
    _num_committed: int  # leading blocks that were found in the prefix cache, or have been offered to it
    num_hit_tokens: int  # found in the prefix cache when it was allocated
    room: int  # tokens that fit without `grow`
    commit_at: int  # with fewer tokens computed, `commit` has nothing to do
    _num_announced: int = 0  # leading blocks that the ranks have been told of


class KvCacheManager:
    """Gives sequences room in the KV cache, and keeps what they have computed for others to reuse."""

    def __init__(self, *, records_events: bool) -> None:
        self._events = KvEvents() if records_events else None
        self._pool = BlockPool(0, kv_events=self._events)

    @property
    def block_counts(self) -> BlockCounts:
        return BlockCounts(self._pool.num_free, self._pool.num_blocks)

    @property
    def max_sequence_tokens(self) -> int:
        """The longest sequence that fits when it is alone; 0 until the first ranks are ready."""
        return self._pool.num_blocks * TOKENS_PER_BLOCK

    def reset(self, capacity: Capacity) -> None:
        """New ranks start with an empty cache. Every allocation must have been freed."""
        self._pool.reset(capacity.num_blocks, capacity.max_idle_blocks)

    def reset_prefix_cache(self) -> None:
        """Allocations keep their blocks, but nothing computed so far is found again."""
        self._pool.forget_prefixes()

    def events_since(self, cursor: int | None) -> tuple[int, list[Change]]:
        """The next cursor, and the changes to the prefix cache."""
        events = self._events or KvEvents()
        return events.cursor, events.since(cursor)

    def allocate(self, hashes: BlockHashes, num_tokens: int, *, reuses_prefix: bool) -> Allocation | None:
        """Room for all of a sequence's tokens, beginning with the longest cached prefix. None: they don't fit."""
        hits = self._pool.find(hashes.first(reusable_blocks(num_tokens))) if reuses_prefix else []
        return self._take(hashes, hits, blocks_for(num_tokens))

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Make room for this many tokens in all. False: they don't fit, and nothing has changed."""
        blocks = self._pool.take(max(0, blocks_for(num_tokens) - len(allocation._blocks)), [])
        if blocks is None:
            return False
        allocation._blocks += blocks
        allocation.room = len(allocation._blocks) * TOKENS_PER_BLOCK
        return True

    def announce(self, allocation: Allocation, sequence_id: int, plan: Plan) -> None:
        """Write into the plan what the ranks do not yet know of this allocation."""
        if blocks := allocation._blocks[allocation._num_announced :]:
            plan.new_blocks.setdefault(sequence_id, []).extend(blocks)
            allocation._num_announced = len(allocation._blocks)

    def commit(self, allocation: Allocation, num_computed: int) -> None:
        """This many leading tokens are computed and will never be rewritten, so other sequences may reuse them."""
        num_full = min(num_computed // TOKENS_PER_BLOCK, len(allocation._blocks))
        hashes = allocation._hashes.first(num_full)
        events = None if allocation._hashes.prompt.is_private else self._events
        for index in range(allocation._num_committed, num_full):
            if self._pool.publish(allocation._blocks[index], hashes[index]) and events:
                parent = hashes[index - 1] if index else None
                events.store(index, Stored(hashes[index], parent, allocation._hashes.token_ids(index)))
        allocation._num_committed, allocation.commit_at = num_full, (num_full + 1) * TOKENS_PER_BLOCK

    def free(self, allocation: Allocation) -> None:
        self._pool.release(allocation._blocks)
        allocation._blocks, allocation.room = [], 0

    def hold_for_export(self, allocation: Allocation, num_prompt_tokens: int) -> Allocation:
        """A second hold on a computed prompt's reusable blocks, which outlasts its sequence."""
        blocks = allocation._blocks[: reusable_blocks(num_prompt_tokens)]
        held = self._take(allocation._hashes, blocks, len(blocks))
        assert held is not None  # it needs no new block
        return held

    def allocate_for_import(self, hashes: BlockHashes, num_prompt_tokens: int) -> Allocation | None:
        """Room for a prompt's reusable blocks. None: all of them are cached already, or the others don't fit."""
        num_blocks = reusable_blocks(num_prompt_tokens)
        hits = self._pool.find(hashes.first(num_blocks))
        return self._take(hashes, hits, num_blocks) if len(hits) < num_blocks else None

    def block_ids(self, allocation: Allocation) -> list[int]:
        return list(allocation._blocks)

    def _take(self, hashes: BlockHashes, hits: list[int], num_blocks: int) -> Allocation | None:
        blocks = self._pool.take(num_blocks - len(hits), hits)
        if blocks is None:
            return None
        num_hit_tokens, room = len(hits) * TOKENS_PER_BLOCK, num_blocks * TOKENS_PER_BLOCK
        return Allocation(hashes, blocks, len(hits), num_hit_tokens, room, num_hit_tokens + TOKENS_PER_BLOCK)
