"""Continuous batching: which sequences run in a step, with which blocks, and what the step's result does to them.

A sequence is waiting, running or finished. Running sequences are served oldest first, and the newest gives up its
blocks when they run out. Ranks run plans in order, so a block may be given away while a step that writes to it is
still in flight: its next owner's step comes later.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import count

from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.engine.scheduler.latencies import Latencies
from tailrace.engine.scheduler.sequence import Request, Sequence
from tailrace.ipc.event_log import Tokens
from tailrace.ipc.generation import Finish
from tailrace.ipc.plans import Capacity, Plan, StepResult, blocks_for
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.status import Totals


class Batcher:
    def __init__(self, pool: BlockPool, max_num_seqs: int, totals: Totals, latencies: Latencies) -> None:
        self.pool = pool
        self.on_prompt_cached: Callable[[Sequence], None] = lambda sequence: None
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self.in_flight: deque[Plan] = deque()
        self._capacity = Capacity(num_blocks=0, max_num_batched_tokens=0)
        self._max_num_seqs = max_num_seqs
        self._totals = totals
        self._latencies = latencies
        self._sequence_ids = count()
        self._step_ids = count()
        self._ended: list[int] = []

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def withdraw(self, sequence: Sequence) -> None:
        """Neither waiting nor running. Whatever a step in flight brings for it is ignored."""
        self.waiting.pop(sequence, None)
        if sequence.id is not None:
            del self.running[sequence.id]
            self._ended.append(sequence.id)
            self.pool.release(sequence.blocks)
            sequence.id, sequence.blocks = None, []

    def finish(self, sequence: Sequence, reason: str) -> None:
        if not sequence.is_finished:
            sequence.is_finished = True
            self.withdraw(sequence)
            self._totals.finished[reason] = self._totals.finished.get(reason, 0) + 1
            self._latencies.finished(sequence)

    def requeue(self, sequences: Iterable[Sequence]) -> None:
        for sequence in reversed(list(sequences)):
            self.withdraw(sequence)
            self.enqueue(sequence, first=True)

    def requests_in_flight(self) -> list[Request]:
        sequences = (self.running.get(sequence_id) for plan in self.in_flight for sequence_id in plan.sequence_ids)
        return list(dict.fromkeys(sequence.request for sequence in sequences if sequence))

    def forget_ranks(self) -> None:
        self.requeue(self.running.values())
        self.in_flight.clear()
        self._ended = []

    def use_ranks(self, capacity: Capacity) -> None:
        """New ranks start with an empty cache."""
        self._capacity = capacity
        self.pool.reset(capacity.num_blocks, capacity.max_idle_blocks)

    def plan(self, incarnation: int, only: Request | None = None) -> Plan | None:
        if len(self.in_flight) >= self._capacity.steps_in_flight:
            return None
        plan = Plan(incarnation, 0, [], [], [], [], [], {})
        num_preemptions = self._totals.preemptions
        budget = self._plan_running(plan, self._capacity.max_num_batched_tokens)
        if self._totals.preemptions == num_preemptions:
            budget = self._plan_waiting(plan, budget, only)
        plan.num_drafts = [0] * len(plan.sequence_ids)
        if self._capacity.max_drafts and plan.sequence_ids:
            self._reserve_drafts(plan, min(self._capacity.max_drafts, budget // len(plan.sequence_ids)))
        if not plan.sequence_ids and not self._ended:
            return None
        plan.step_id, plan.ended, self._ended = next(self._step_ids), self._ended, []
        self.in_flight.append(plan)
        return plan

    def commit(self, result: StepResult) -> None:
        plan = self.in_flight.popleft()
        assert plan.step_id == result.step_id
        rows = zip(plan.sequence_ids, plan.num_tokens, plan.num_drafts, result.token_ids, strict=True)
        find, logprobs, served, num_generated = self.running.get, result.logprobs, [], 0
        for row, (sequence_id, num_run, num_drafts, sampled) in enumerate(rows):
            if (sequence := find(sequence_id)) is None:
                continue
            sequence.num_in_flight -= num_run + num_drafts
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs.get(row, ())
            if not sampled:
                sequence.num_cached = min(sequence.num_cached + num_run, len(sequence.token_ids) - 1)
                self._publish(sequence)
                continue
            event = sequence.extend(sampled)
            if logprobs and row in logprobs:
                event.logprobs = logprobs[row][: len(event.token_ids)]
            if sequence.num_cached // TOKENS_PER_BLOCK > sequence.num_published:
                self._publish(sequence)
            if sequence.num_prompt_hits is not None:
                self._finish_prompt(sequence, event)
            if event.finish is not None:
                self.finish(sequence, "length" if event.finish is Finish.LENGTH else "stop")
            served.append(sequence)
            num_generated += len(event.token_ids)
        self._latencies.got_tokens(served)
        self._totals.generated_tokens += num_generated
        self._totals.drafts += result.num_drafts
        self._totals.accepted_drafts += result.num_accepted_drafts

    def _plan_running(self, plan: Plan, budget: int) -> int:
        add_id, add_count = plan.sequence_ids.append, plan.num_tokens.append
        for sequence_id, sequence in list(self.running.items()):
            position = sequence.num_cached + sequence.num_in_flight
            num_tokens = len(sequence.token_ids) - position
            if num_tokens <= 0:  # it goes on from a token that a step in flight is sampling
                if position + 1 >= sequence.max_length:
                    continue
                num_tokens = 1
            if num_tokens > budget:
                num_tokens = budget
            if not num_tokens or sequence.id is None:
                break
            if position + num_tokens > len(sequence.blocks) * TOKENS_PER_BLOCK:
                self._make_room(sequence, position + num_tokens, plan)
                if sequence.id is None:
                    break
            add_id(sequence_id)
            add_count(num_tokens)
            sequence.num_in_flight += num_tokens
            budget -= num_tokens
        return budget

    def _make_room(self, sequence: Sequence, num_tokens: int, plan: Plan) -> None:
        """Preempt the newest sequences, down to this one itself, until it has the blocks."""
        while sequence.id is not None and not self._grow(sequence, num_tokens, plan):
            self._totals.preemptions += 1
            self.requeue([next(reversed(self.running.values()))])

    def _grow(self, sequence: Sequence, num_tokens: int, plan: Plan) -> bool:
        assert sequence.id is not None
        blocks = self.pool.take(max(0, blocks_for(num_tokens) - len(sequence.blocks)), [])
        if blocks:
            sequence.blocks += blocks
            plan.new_blocks.setdefault(sequence.id, []).extend(blocks)
        return blocks is not None

    def _plan_waiting(self, plan: Plan, budget: int, only: Request | None) -> int:
        while budget and len(self.running) < self._max_num_seqs:
            candidates = self.waiting if only is None else filter(self.waiting.__contains__, only.sequences)
            sequence = next(iter(candidates), None)
            if sequence is None or not self._start(sequence):
                break
            assert sequence.id is not None
            sequence.num_in_flight = min(len(sequence.token_ids) - sequence.num_cached, budget)
            budget -= sequence.num_in_flight
            plan.started.append(sequence.describe())
            plan.new_blocks[sequence.id] = list(sequence.blocks)
            plan.sequence_ids.append(sequence.id)
            plan.num_tokens.append(sequence.num_in_flight)
        return budget

    def _start(self, sequence: Sequence) -> bool:
        """Only with blocks for every token that it has, so that a long prompt is not begun just to be preempted."""
        scores_prompt = sequence.leads and sequence.request.submit.sampling.prompt_logprobs is not None
        num_reusable = 0 if scores_prompt else sequence.num_reusable_blocks
        shared = self.pool.find(sequence.hash_blocks(num_reusable)[:num_reusable])
        blocks = self.pool.take(blocks_for(len(sequence.token_ids)) - len(shared), shared)
        if blocks is None:
            return False
        del self.waiting[sequence]
        sequence.id = next(self._sequence_ids)
        self.running[sequence.id] = sequence
        sequence.blocks, sequence.num_published = blocks, len(shared)
        sequence.num_cached = len(shared) * TOKENS_PER_BLOCK
        sequence.prompt_logprobs = [] if scores_prompt else None
        if sequence.leads and sequence.num_prompt_hits is None:
            sequence.num_prompt_hits = sequence.num_cached
            self._latencies.started(sequence)
        return True

    def _reserve_drafts(self, plan: Plan, most: int) -> None:
        """From what is left over: a draft is never worth a preemption."""
        for row, sequence_id in enumerate(plan.sequence_ids):
            sequence = self.running[sequence_id]
            if self._capacity.drafts_need_grammar and sequence.request.submit.sampling.grammar is None:
                continue
            end = sequence.num_cached + sequence.num_in_flight
            num_drafts = min(most, sequence.max_length - 1 - end)
            is_decoding = plan.num_tokens[row] == 1 and end >= len(sequence.token_ids)
            if is_decoding and num_drafts > 0 and self._grow(sequence, end + num_drafts, plan):
                plan.num_drafts[row] = num_drafts
                sequence.num_in_flight += num_drafts

    def _publish(self, sequence: Sequence) -> None:
        num_full = min(sequence.num_cached // TOKENS_PER_BLOCK, len(sequence.blocks))
        sequence.publish(self.pool, sequence.blocks[:num_full], sequence.num_published)
        sequence.num_published = num_full

    def _finish_prompt(self, leader: Sequence, event: Tokens) -> None:
        """The prompt's blocks are in the prefix cache now, which is how its other samples come to share them."""
        assert leader.num_prompt_hits is not None
        event.num_cached_tokens, event.prompt_logprobs = leader.num_prompt_hits, leader.prompt_logprobs
        self._totals.prompt_tokens += len(leader.prompt.token_ids)
        self._totals.cached_tokens += leader.num_prompt_hits
        self.on_prompt_cached(leader)
        self.requeue(leader.followers)
        leader.num_prompt_hits, leader.prompt_logprobs, leader.followers = None, None, []
