"""The only code that takes, shares, publishes or frees KV blocks and the slots of recurrent states.

The batcher speaks to it in tokens, and never sees a block: how tokens are laid out in the cache is decided here alone.
KV transfer, whose messages name blocks, may read an allocation's through `block_ids`.

All groups draw on one pool, so what a window frees serves any layer. A window's old blocks and a sequence's old states
are worth keeping only where a later prompt is likely to go on from. Those lengths, in blocks, are its resume points.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.engine.scheduler.kv_cache.events import KvEvents
from tailrace.engine.scheduler.kv_cache.groups import Group, Table
from tailrace.engine.scheduler.kv_cache.hashes import BlockHashes
from tailrace.engine.scheduler.kv_cache.prompt_logprobs import PromptLogprobCache
from tailrace.engine.scheduler.kv_cache.states import SequenceStates, StateSlots
from tailrace.ipc.kv_events import Change, Stored
from tailrace.ipc.plans import Capacity, Plan, blocks_for
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.status import BlockCounts

# Resume points, in blocks before a prompt's end: for the same prompt again, for a next turn whose template drops this
# one's last few tokens, and for another question about the same document.
_BEFORE_PROMPT_END = (0, 1, 16)


def reusable_blocks(num_tokens: int) -> int:
    """How many can come from a cache. The last token is always computed, since the next is drawn from its logits."""
    return (num_tokens - 1) // TOKENS_PER_BLOCK


@dataclass(eq=False, slots=True)
class Allocation:
    """One holder's part of the cache. Only the manager writes to it.

    `room` and `commit_at` let the batcher skip a call to the manager in the many steps that need none.
    """

    _hashes: BlockHashes
    _tables: list[Table]  # by group
    _num_committed: int  # leading blocks that were found in the prefix cache, or have been offered to it
    num_hit_tokens: int  # found in the prefix cache when it was allocated
    room: int  # tokens that fit without `grow`
    commit_at: int  # with fewer tokens computed, `commit` has nothing to do
    _resume_points: set[int] = field(default_factory=set)
    _states: SequenceStates | None = None


class KvCacheManager:
    """Gives sequences room in the KV cache, and keeps what they have computed for others to reuse."""

    def __init__(self, *, records_events: bool) -> None:
        self._events = KvEvents() if records_events else None
        self.reset(Capacity(num_blocks=0, max_num_batched_tokens=0))

    def reset(self, capacity: Capacity) -> None:
        """New ranks start with an empty cache. Every allocation must have been freed."""
        self.max_sequence_tokens = capacity.max_sequence_tokens()  # 0 until the first ranks are ready
        self._capacity, self._groups = capacity, list(map(Group, capacity.windows))
        self._has_windows = any(window is not None for window in capacity.windows)
        max_idle = capacity.max_idle_blocks and capacity.max_idle_blocks * len(self._groups)
        self._pool = BlockPool(capacity.pool_size, max_idle, self._events)
        self._states = StateSlots(capacity) if capacity.num_states else None
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        """Allocations keep their blocks, but nothing computed so far is found again."""
        self._pool.forget_prefixes()
        self.prompt_logprobs = PromptLogprobCache()
        if self._states:
            self._states.pool.forget_prefixes()
        if self._events:
            self._events.clear()

    @property
    def block_counts(self) -> BlockCounts:
        """In blocks for every layer. If a smaller share of the states is free, that share counts."""
        total, free = self._capacity.num_blocks, self._pool.num_free // len(self._groups)
        if self._states:
            free = min(free, total * self._states.pool.num_free // self._capacity.num_states)
        return BlockCounts(free, total)

    def events_since(self, cursor: int | None) -> tuple[int, list[Change]]:
        """The next cursor, and the changes to the prefix cache."""
        events = self._events or KvEvents()
        return events.cursor, events.since(cursor)

    def allocate(self, hashes: BlockHashes, num_tokens: int, max_hit_tokens: int | None = None) -> Allocation | None:
        """Room to compute all of a sequence's tokens, after the longest cached prefix. None: there is too little."""
        wanted = hashes.first(
            reusable_blocks(num_tokens if max_hit_tokens is None else min(num_tokens, max_hit_tokens + 1))
        )
        num_hits, fork = self._longest_hit(wanted)
        hit = wanted[:num_hits]
        if self._states and not self._states.has_room(hit):
            return None
        starts = [group.first_needed(num_hits) for group in self._groups]
        spans = [
            range(start, start + self._capacity.most_blocks(group.window, blocks_for(num_tokens) - start))
            for group, start in zip(self._groups, starts, strict=True)
        ]
        if allocation := self._take(hashes, self._find(hit, spans), spans, num_hits):
            prompt_end = reusable_blocks(len(hashes.prompt.token_ids))
            allocation._resume_points = {num_hits, fork, *(prompt_end - back for back in _BEFORE_PROMPT_END)}
            if self._states:
                allocation._states, allocation.commit_at = self._states.open(hit, allocation._resume_points), 0
        return allocation

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Make room for this many tokens in all. False: they don't fit, and nothing has changed."""
        length, tables = blocks_for(num_tokens), allocation._tables
        if len(tables) == 1 and len(tables[0].blocks) == length - 1 and self._pool.num_free:  # as in most decoding
            tables[0].blocks.append(self._pool.take_one())
        else:
            missing = [max(0, length - len(table.blocks)) for table in tables]
            if (blocks := self._pool.take(sum(missing), [])) is None:
                return False
            new = iter(blocks)
            for table, count in zip(tables, missing, strict=True):
                table.blocks += islice(new, count)
        allocation.room = max(allocation.room, length * TOKENS_PER_BLOCK)
        return True

    def announce(self, allocation: Allocation, sequence_id: int, plan: Plan) -> None:
        """Write into the plan what the ranks do not yet know of this allocation's blocks."""
        for group, table in enumerate(allocation._tables):
            if blocks := table.blocks[table.num_announced :]:
                plan.new_blocks.append((sequence_id, group, blocks))
                table.num_announced = len(table.blocks)

    def plan_states(self, allocation: Allocation, start: int, end: int, plan: Plan) -> None:
        """Call it for each of the plan's rows, in order, with the tokens that the row computes."""
        assert self._states and allocation._states
        self._states.plan_row(allocation._states, start, end, plan)

    def plan_draft_states(self, allocation: Allocation, row: int, num_drafts: int, plan: Plan) -> int:
        """How many of these drafts the row may have."""
        if self._states and allocation._states:
            return self._states.plan_drafts(allocation._states, row, num_drafts, plan)
        return num_drafts

    def commit(self, allocation: Allocation, num_computed: int) -> None:
        """A step is done, and this many leading tokens will never be rewritten, so other sequences may reuse them."""
        num_full = min(num_computed, allocation.room) // TOKENS_PER_BLOCK
        if num_full > allocation._num_committed:
            self._publish(allocation, num_full)
            if self._has_windows:
                self._free_behind_windows(allocation, reusable_blocks(num_computed))
        if self._states and allocation._states:
            self._states.commit(allocation._states, allocation._hashes, num_computed)
        else:
            allocation.commit_at = (num_full + 1) * TOKENS_PER_BLOCK

    def free(self, allocation: Allocation) -> None:
        """The last blocks are evicted first, as they are of no use without those before them."""
        from_the_end = chain.from_iterable(zip_longest(*map(reversed, self.block_ids(allocation))))
        self._pool.release([block for block in from_the_end if block is not None])
        if self._states and allocation._states:
            self._states.close(allocation._states)
        allocation._tables, allocation._states, allocation.room = [], None, 0

    def hold_for_export(self, allocation: Allocation, num_prompt_tokens: int) -> Allocation:
        """A second hold on the blocks that going on from a prompt needs. Take it before the prompt's last `commit`."""
        length = reusable_blocks(num_prompt_tokens)
        spans = self._needed_after(length)
        blocks = [table.blocks[span.start : span.stop] for table, span in zip(allocation._tables, spans, strict=True)]
        held = self._take(allocation._hashes, blocks, spans, length)
        assert held is not None  # it needs no new block
        return held

    def allocate_for_import(self, hashes: BlockHashes, num_prompt_tokens: int) -> Allocation | None:
        """Room for those same blocks. None: all of them are cached already, or the others don't fit."""
        wanted = hashes.first(reusable_blocks(num_prompt_tokens))
        (num_hits, _), spans = self._longest_hit(wanted), self._needed_after(len(wanted))
        if num_hits == len(wanted):
            return None
        return self._take(hashes, self._find(wanted[:num_hits], spans), spans, num_hits)

    def has_all_cached(self, hashes: BlockHashes, num_prompt_tokens: int) -> bool:
        wanted = hashes.first(reusable_blocks(num_prompt_tokens))
        return self._longest_hit(wanted)[0] == len(wanted)

    def keep_cached(self, allocation: Allocation) -> Callable[[], None]:
        """Once it is freed, its blocks are the last to leave the prefix cache, until the result is called."""
        awaited, blocks = self._pool.awaited, list(chain.from_iterable(self.block_ids(allocation)))
        awaited.update(blocks)

        def stop() -> None:
            for block in blocks:
                awaited[block] -= 1
                if not awaited[block]:
                    del awaited[block]

        return stop

    def block_ids(self, allocation: Allocation, first_block: int = 0) -> list[list[int]]:
        """By group, those that it holds from this one on."""
        return [table.blocks[max(table.start, first_block) :] for table in allocation._tables]

    def _longest_hit(self, hashes: list[bytes]) -> tuple[int, int]:
        """How many blocks every group and the states accept; and where this prompt forks from those before it."""
        length = fork = len(hashes)
        for number, group in enumerate(self._groups):
            if group.window is None:
                length = fork = group.longest_hit(hashes, length, self._pool.published(number))
        before = None
        while length != before:  # what one shortens, another may not accept
            before = length = self._states.longest_hit(hashes, length) if self._states else length
            for number, group in enumerate(self._groups):
                if group.window is not None:
                    length = group.longest_hit(hashes, length, self._pool.published(number))
        return length, fork

    def _needed_after(self, length: int) -> list[range]:
        return [range(group.first_needed(length), length) for group in self._groups]

    def _find(self, hit: list[bytes], spans: list[range]) -> list[list[int]]:
        published = self._pool.published
        return [list(map(published(group).__getitem__, hit[span.start :])) for group, span in enumerate(spans)]

    def _take(
        self, hashes: BlockHashes, shared: list[list[int]], spans: list[range], num_hits: int
    ) -> Allocation | None:
        """Each group gets the entries of its span: its `shared` blocks, and then new ones."""
        blocks = self._pool.take(sum(map(len, spans)) - sum(map(len, shared)), list(chain(*shared)))
        if blocks is None:
            return None
        new = iter(blocks)
        tables = [
            Table([0] * span.start + own + list(islice(new, len(span) - len(own))), span.start)
            for own, span in zip(shared, spans, strict=True)
        ]
        num_hit_tokens, room = num_hits * TOKENS_PER_BLOCK, min(span.stop for span in spans) * TOKENS_PER_BLOCK
        return Allocation(hashes, tables, num_hits, num_hit_tokens, room, num_hit_tokens + TOKENS_PER_BLOCK)

    def _publish(self, allocation: Allocation, num_full: int) -> None:
        hashes, first = allocation._hashes, allocation._num_committed
        for group, table in enumerate(allocation._tables):
            events, start = None if group or hashes.prompt.is_private else self._events, max(first, table.start)
            for index, block_hash in enumerate(hashes.between(start, num_full), start):
                if self._pool.publish(table.blocks[index], block_hash, group) and events:
                    parent = hashes.between(index - 1, index)[0] if index else None
                    events.store(index, Stored(block_hash, parent, hashes.token_ids(index)))
        allocation._num_committed = num_full

    def _free_behind_windows(self, allocation: Allocation, length: int) -> None:
        """Ranks run steps in order, so none that is in flight or yet to come sees a block that is freed here."""
        for group, table in zip(self._groups, allocation._tables, strict=True):
            if (start := group.first_needed(length)) > table.start:
                self._pool.release(table.blocks[table.start : start])
                for index in range(table.start, start):
                    # Of the points after a block, the nearest reaches furthest back.
                    point = min((point for point in allocation._resume_points if point > index), default=None)
                    if point is None or index < group.first_needed(point):
                        self._pool.mark_cold(table.blocks[index])
                table.start = start
