"""Slots for recurrent state. A state is good only at the very token after which it was written.

A running sequence has one working slot, which each step overwrites. A state at a block boundary is written to a slot
of its own instead, and is published as a checkpoint under that block's hash; a checkpoint is read, and never written
again. Each draft has a slot too, since a state cannot be cut back. So nothing is ever copied or cleared: a step reads
whichever slot has the sequence's latest state.

A step holds every slot that it names until its result is in. Thus no row's source is another row's target.
"""

from collections import deque
from dataclasses import dataclass, field

from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.engine.scheduler.kv_cache.hashes import BlockHashes
from tailrace.ipc.plans import Capacity, Plan
from tailrace.ipc.settings import TOKENS_PER_BLOCK


@dataclass(slots=True)
class _Step:
    held: list[int]
    targets: dict[int, int]  # its slots besides the working one, by the number of tokens that the state has seen
    end: int  # that number at the end of the row, before any draft


@dataclass(slots=True)
class SequenceStates:
    """One running sequence's slots, numbered as the pool has them: from 0, where the ranks' slot 0 is the zeros."""

    working: int
    source: int | None  # has the state after all planned steps, and a hold of its own; None: there are no tokens yet
    resume_points: set[int]
    steps: deque[_Step] = field(default_factory=deque)  # in flight
    passing: bytes | None = None  # the latest checkpoint, if it is wanted only until there is a later one


class StateSlots:
    """The pool of states. A part of it is kept from new sequences, for checkpoints and drafts."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.num_states, capacity.max_idle_states)
        self._num_spare = capacity.num_states - capacity.max_working_states

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """The greatest number of blocks, up to `limit`, that ends at a checkpoint."""
        published = self.pool.published()
        return next((length for length in range(limit, 0, -1) if hashes[length - 1] in published), 0)

    def has_room(self, hit: list[bytes]) -> bool:
        return self.pool.fits(1 + self._num_spare, self._checkpoint(hit))

    def open(self, hit: list[bytes], resume_points: set[int]) -> SequenceStates:
        """For a sequence that starts after the blocks with these hashes, once `has_room` has said so."""
        checkpoint = self._checkpoint(hit)
        taken = self.pool.take(1, checkpoint)
        assert taken is not None
        return SequenceStates(taken[0], checkpoint[0] if checkpoint else None, resume_points)

    def plan_row(self, own: SequenceStates, start: int, end: int, plan: Plan) -> None:
        """The plan's next row computes these tokens. It saves at resume points and at its last block boundary."""
        row, step = len(plan.state_sources), _Step([] if own.source is None else [own.source], {}, end)
        own.steps.append(step)
        plan.state_sources.append(0 if own.source is None else 1 + own.source)
        if (first := start // TOKENS_PER_BLOCK) < (last := end // TOKENS_PER_BLOCK):
            for length in sorted({last, *(point for point in own.resume_points if first < point < last)}):
                self._add_target(step, row, length * TOKENS_PER_BLOCK, plan)
        if end not in step.targets:
            plan.state_targets.append((row, end, 1 + own.working))
        own.source = step.targets.get(end, own.working)
        self.pool.hold([own.source])

    def plan_drafts(self, own: SequenceStates, row: int, wanted: int, plan: Plan) -> int:
        """How many drafts have a slot. They get few, as every slot that they take may evict a checkpoint."""
        step = own.steps[-1]
        count = min(wanted, max(1, self._num_spare // len(plan.sequence_ids)), self.pool.num_free)
        for ahead in range(1, count + 1):
            self._add_target(step, row, step.end + ahead, plan)
        return count

    def commit(self, own: SequenceStates, hashes: BlockHashes, num_computed: int) -> None:
        """The oldest step in flight is done. Its states beyond `num_computed` tokens are of rejected drafts."""
        step = own.steps.popleft()
        if num_computed > step.end:
            assert own.source is not None and not own.steps, "steps with drafts do not overlap"
            step.held.append(own.source)
            own.source = step.targets[num_computed]
            self.pool.hold([own.source])
        outdated = []
        for num_tokens, slot in step.targets.items():
            length, rest = divmod(num_tokens, TOKENS_PER_BLOCK)
            if num_tokens <= num_computed and not rest:
                self.pool.publish(slot, block_hash := hashes.first(length)[-1])
                outdated.append(own.passing)
                own.passing = None if length in own.resume_points else block_hash
        self.pool.release(step.held)
        for passed in outdated:
            if passed is not None and passed in self.pool.published():
                self.pool.mark_cold(self.pool.published()[passed])

    def close(self, own: SequenceStates) -> None:
        for step in own.steps:
            self.pool.release(step.held)
        self.pool.release([own.working] if own.source is None else [own.source, own.working])

    def _checkpoint(self, hit: list[bytes]) -> list[int]:
        return [self.pool.published()[hit[-1]]] if hit else []

    def _add_target(self, step: _Step, row: int, num_tokens: int, plan: Plan) -> None:
        """Unless the pool is full: no sequence needs one to go on."""
        for slot in self.pool.take(1, []) or ():
            step.held.append(slot)
            step.targets[num_tokens] = slot
            plan.state_targets.append((row, num_tokens, 1 + slot))
