"""Continuous batching: which sequences run in a step, with which blocks, and what the step's result does to them.

Running sequences are served by priority and then oldest first, and when the KV cache is full the last is preempted.
Ranks run plans in order, so a block may be given away while a step that writes to it is still in flight: its next
owner's step comes later.

A sequence starts only on tokens that the running ones leave over, so only the newest of each priority can be in
mid-prefill.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import count, takewhile

from tailrace.engine.scheduler.adapter_turns import AdapterTurns
from tailrace.engine.scheduler.kv_cache.manager import KvCacheManager
from tailrace.engine.scheduler.latencies import Latencies
from tailrace.engine.scheduler.pacer import Pacer
from tailrace.engine.scheduler.plain_rows import extend_plain_rows
from tailrace.engine.scheduler.sequence import Request, Sequence, State
from tailrace.engine.scheduler.waiting import WaitingQueue
from tailrace.ipc.event_log import Pooled, Started, Tokens, WeightVersion
from tailrace.ipc.generation import LAUNCH_VERSION, Finish, Logprob
from tailrace.ipc.plans import Capacity, Plan, StepResult
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.status import Totals

# Starting a sequence takes time, and room in the plan, for each of its tokens, even for those that are cached.
_MAX_STARTED_TOKENS_PER_STEP = 2**19


class Batcher:
    """Owns the waiting queue and the running set, and makes every change to a sequence's state."""

    def __init__(
        self, kv_cache: KvCacheManager, max_num_seqs: int, totals: Totals, latencies: Latencies, max_loras: int = 1
    ) -> None:
        self.on_prefilled: Callable[[Sequence], None] = lambda sequence: None
        self._adapter_turns = AdapterTurns(max_loras)
        self.waiting = WaitingQueue(self._adapter_turns.runnable)
        self.running: dict[int, Sequence] = {}
        self.in_flight: deque[Plan] = deque()
        self.lacks_cache = False  # in the last plan, a sequence could not start or go on for want of blocks
        self.weight_version = LAUNCH_VERSION  # it changes only while no sequence runs
        self._kv_cache = kv_cache
        self._capacity = Capacity(num_blocks=0, max_num_batched_tokens=0)
        self._pacer = Pacer(self._capacity.pacing)
        self._max_num_seqs = max_num_seqs
        self._totals = totals
        self._latencies = latencies
        self._sequence_ids = count()
        self._step_ids = count()
        self._ended: list[int] = []
        self._making_way: list[Sequence] = []  # to be preempted in the next plan, unless room comes free before

    @property
    def has_left_ranks(self) -> bool:
        """They have no step to run, and have been told of the end of every sequence."""
        return not (self.running or self.in_flight or self._ended)

    def unblock(self, sequences: Iterable[Sequence], *, first: bool) -> None:
        """Queue those that are blocked, at the head of the queue or at its tail."""
        for sequence in sequences:
            if sequence.state is State.BLOCKED:
                self._move(sequence, State.WAITING)
                if first:
                    self.waiting.move_to_front(sequence)

    def block(self, request: Request) -> None:
        for sequence in request.sequences:
            if sequence.state is State.WAITING:
                self._move(sequence, State.BLOCKED)

    def preempt(self, sequences: Iterable[Sequence]) -> None:
        """They give up their cache, and wait at the head of the queue, in this order, to be computed again."""
        for sequence in reversed(list(sequences)):
            self._move(sequence, State.WAITING)
            self.waiting.move_to_front(sequence)

    def finish(self, sequence: Sequence, reason: str | None) -> None:
        """With no reason it is not counted, since it goes on at another replica."""
        if sequence.state is State.FINISHED:
            return
        self._move(sequence, State.FINISHED)
        if reason is not None:
            self._totals.finished[reason] = self._totals.finished.get(reason, 0) + 1
            self._latencies.finished(sequence)

    def requests_in_flight(self) -> Counter[Request]:
        """Each with its number of rows."""
        sequences = (self.running.get(sequence_id) for plan in self.in_flight for sequence_id in plan.sequence_ids)
        return Counter(sequence.request for sequence in sequences if sequence)

    def forget_ranks(self) -> None:
        self.preempt(self.running.values())
        self.in_flight.clear()
        self._ended = []

    def use_ranks(self, capacity: Capacity) -> None:
        self._capacity, self._pacer = capacity, Pacer(capacity.pacing)

    def plan(self, incarnation: int, only: Request | None = None) -> Plan | None:
        """The next step, if the ranks have room for one. With `only`, no other request starts to run."""
        if len(self.in_flight) >= self._capacity.steps_in_flight and not self._may_decode_ahead():
            return None
        plan, self.lacks_cache = Plan(incarnation, 0), False
        if self._making_way:
            self._preempt_making_way()
        num_preemptions = self._totals.preemptions
        step_tokens = most = self._capacity.max_num_batched_tokens
        if any(map(_is_decoding, self.running.values())):
            step_tokens = self._pacer.step_tokens(len(self.running), most)
        budget = self._plan_running(plan, step_tokens, may_yield=only is None)
        if self._totals.preemptions == num_preemptions:
            budget = self._plan_waiting(plan, budget, only)
        if self._making_way and not plan.sequence_ids:  # no step would come, after which to plan again
            return self.plan(incarnation, only)
        if budget:  # no prompt was held back, and drafters weigh their own cost in time
            budget += most - step_tokens
        plan.num_drafts = [0] * len(plan.sequence_ids)
        if self._capacity.num_states:
            self._plan_states(plan)
        if self._capacity.max_drafts and plan.sequence_ids:
            self._reserve_drafts(plan, min(self._capacity.max_drafts, budget // len(plan.sequence_ids)))
        return self._put_in_flight(plan)

    def plan_endings(self, incarnation: int) -> Plan | None:
        """In place of `plan`, while nothing may run."""
        return None if self.in_flight else self._put_in_flight(Plan(incarnation, 0))

    def _preempt_making_way(self) -> None:
        """One that yields to a more urgent request keeps its place among its equals."""
        sequences, self._making_way = self._making_way, []
        for sequence in sequences:
            self._totals.preemptions += 1
            self._move(sequence, State.WAITING)
            if self.waiting.outranks(sequence.request):
                self.waiting.move_to_front(sequence)

    def _may_decode_ahead(self) -> bool:
        """Both steps would only decode, with no drafts, which need the last step's token."""
        if len(self.in_flight) != 1 or self.waiting or not self._pacer.overlaps_decodes:
            return False
        if any(num_tokens > 1 for num_tokens in self.in_flight[0].num_tokens) or any(self.in_flight[0].num_drafts):
            return False
        return not any(_is_prefilling(each) or self._takes_drafts(each) for each in self.running.values())

    def _takes_drafts(self, sequence: Sequence) -> bool:
        has_drafter = not self._capacity.drafts_need_grammar or sequence.request.submit.sampling.grammar is not None
        return has_drafter and self._capacity.max_drafts > 0

    def _put_in_flight(self, plan: Plan) -> Plan | None:
        """None if it has nothing to tell the ranks."""
        if not plan.sequence_ids and not self._ended:
            return None
        plan.step_id, plan.ended, self._ended = next(self._step_ids), self._ended, []
        self.in_flight.append(plan)
        return plan

    def commit(self, result: StepResult) -> None:
        plan = self.in_flight.popleft()
        assert plan.step_id == result.step_id
        self._pacer.observe(plan, result)
        served, due, other_rows = extend_plain_rows(
            self.running, plan.sequence_ids, plan.num_tokens, plan.num_drafts, result.token_ids
        )
        for plain in due:
            assert plain.allocation is not None
            self._kv_cache.commit(plain.allocation, plain.num_cached)
        logprobs, num_generated = result.logprobs, len(served)
        for row in other_rows:
            if (sequence := self.running.get(plan.sequence_ids[row])) is None:
                continue
            num_run, sampled = plan.num_tokens[row], result.token_ids[row]
            if sequence.prompt_logprobs is not None:
                self._gather_prompt_logprobs(sequence, result.prompt_logprobs.get(row, []))
            if sampled:
                event = sequence.extend(sampled)
                if sequence.num_prompt_hits is not None:
                    self._finish_prefill(sequence, event)
            else:  # a chunk of a prefill, short of its end
                sequence.num_cached = min(sequence.num_cached + num_run, sequence.num_tokens - 1)
            assert sequence.allocation is not None
            if sequence.num_cached >= sequence.allocation.commit_at and not sequence.prompt.is_whole:
                self._kv_cache.commit(sequence.allocation, sequence.num_cached)
            if not sampled:
                if row in result.pooled:
                    self._finish_pooled(sequence, result.pooled[row])
                continue
            if logprobs and row in logprobs:
                event.logprobs = logprobs[row][: len(event.token_ids)]
            if event.finish is not None:
                self.finish(sequence, "length" if event.finish is Finish.LENGTH else "stop")
            served.append(sequence)
            num_generated += len(event.token_ids)
        self._latencies.got_tokens(served)
        self._totals.generated_tokens += num_generated
        self._totals.drafts += result.num_drafts
        self._totals.accepted_drafts += result.num_accepted_drafts

    def _move(self, sequence: Sequence, state: State) -> None:
        """Once a sequence has stopped running, whatever a step in flight brings for it is ignored."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        sequence.move_to(state)
        if sequence.id is not None:
            assert sequence.allocation is not None
            del self.running[sequence.id]
            self._ended.append(sequence.id)
            self._adapter_turns.stop(sequence.request)
            self._kv_cache.free(sequence.allocation)
            sequence.id = sequence.allocation = None
            if self._making_way:  # one fewer has to
                self._making_way.remove(sequence if sequence in self._making_way else self._making_way[-1])
        if state is State.WAITING:
            self.waiting.add(sequence)
        elif state is State.RUNNING:
            sequence.id = next(self._sequence_ids)
            last = next(reversed(self.running.values()), sequence)
            self.running[sequence.id] = sequence
            if last.request.priority > sequence.request.priority:
                self.running = dict(sorted(self.running.items(), key=lambda item: item[1].request.priority))
            self._adapter_turns.start(sequence.request, self.waiting)

    def _plan_running(self, plan: Plan, budget: int, *, may_yield: bool) -> int:
        add_id, add_count = plan.sequence_ids.append, plan.num_tokens.append
        for sequence_id, sequence in list(self.running.items()):
            position = sequence.num_cached + sequence.num_in_flight
            num_tokens = sequence.num_tokens - position
            if num_tokens <= 0:  # it goes on from a token that a step in flight is sampling
                if position + 1 >= sequence.max_length:
                    continue
                num_tokens = 1
            elif num_tokens > 1 and may_yield and self.waiting.outranks(sequence.request):
                continue  # its prefill would use the budget up
            room = budget if num_tokens == 1 else self._room_for_prefill(sequence, budget)
            if num_tokens > room:
                num_tokens = room and sequence.chunk_end(position + room) - position
            if not num_tokens or sequence.allocation is None:  # preempted just now, as all after it were
                break
            end = position + num_tokens
            if end > sequence.restart_after:
                self.preempt([] if sequence.num_in_flight else [sequence])  # a token in flight is not thrown away
                continue
            if end > sequence.allocation.room and not self._make_room(sequence, end, plan):
                break
            add_id(sequence_id)
            add_count(num_tokens)
            sequence.num_in_flight += num_tokens
            budget = budget - num_tokens if num_tokens < budget else 0  # an image may stretch the step
        return budget

    def _room_for_prefill(self, sequence: Sequence, budget: int) -> int:
        """Less urgent streams come after it in the step, and keep a token each."""
        later = takewhile(
            lambda other: other.request.priority > sequence.request.priority, reversed(self.running.values())
        )
        return min(budget, max(1, budget - sum(map(_is_decoding, later))))

    def _make_room(self, sequence: Sequence, num_tokens: int, plan: Plan) -> bool:
        """Preempt the last sequences until this one has room. False if it came to be preempted itself."""
        while sequence.state is State.RUNNING:
            if self._grow(sequence, num_tokens, plan):
                return True
            self._totals.preemptions += 1
            self.lacks_cache = True
            self.preempt([next(reversed(self.running.values()))])
        return False

    def _grow(self, sequence: Sequence, num_tokens: int, plan: Plan) -> bool:
        assert sequence.id is not None and sequence.allocation is not None
        has_room = self._kv_cache.grow(sequence.allocation, num_tokens)
        self._kv_cache.announce(sequence.allocation, sequence.id, plan)
        return has_room

    def _plan_waiting(self, plan: Plan, budget: int, only: Request | None) -> int:
        num_slots, num_started_tokens = min(self._max_num_seqs, self._capacity.max_num_batched_tokens), 0
        while sequence := self.waiting.first() if only is None else self.waiting.first_of(only):
            has_slot = len(self.running) < num_slots
            if has_slot and (not budget or num_started_tokens >= _MAX_STARTED_TOKENS_PER_STEP):
                break
            if has_slot and self._is_being_scored(sequence):
                break
            if not has_slot or not self._start(sequence):
                self._making_way = [] if only else self.waiting.make_way(sequence.request, self.running.values())
                break
            self.waiting.charge(sequence)
            num_started_tokens += sequence.num_tokens
            if num_started_tokens >= _MAX_STARTED_TOKENS_PER_STEP:  # its other choices would fill the next step too
                self.waiting.end_turn(sequence.request)
            assert sequence.id is not None and sequence.allocation is not None
            end = sequence.chunk_end(min(sequence.num_tokens, sequence.num_cached + budget))
            sequence.num_in_flight = end - sequence.num_cached
            budget = max(0, budget - sequence.num_in_flight)
            plan.started.append(sequence.describe())
            self._kv_cache.announce(sequence.allocation, sequence.id, plan)
            plan.sequence_ids.append(sequence.id)
            plan.num_tokens.append(sequence.num_in_flight)
        return budget

    def _start(self, sequence: Sequence) -> bool:
        """Only with room for every token that it has, so that a long prefill is not begun just to be preempted."""
        sequence.choose_frequencies(self._capacity.short_context)
        hashes, known, num_top = sequence.hashes, self._kv_cache.prompt_logprobs, sequence.num_top_of_prompt
        most = None if num_top is None else known.num_reusable(hashes, num_top)
        allocation = self._kv_cache.allocate(hashes, sequence.num_tokens, 0 if sequence.prompt.is_whole else most)
        if allocation is None:
            self.lacks_cache = True
            return False
        self._move(sequence, State.RUNNING)
        sequence.allocation, sequence.num_cached = allocation, allocation.num_hit_tokens
        if not (request := sequence.request).log:  # it was under --max-queue-time
            request.append(Started(request.id, request.seed, request.adapter_id))
        if request.weight_version != self.weight_version:
            request.weight_version = self.weight_version
            request.append(WeightVersion(request.id, self.weight_version))
        sequence.prompt_logprobs = None if num_top is None else known.read(hashes, num_top, sequence.num_cached)
        if sequence.leads and sequence.num_prompt_hits is None:
            sequence.num_prompt_hits = sequence.num_cached
            self._latencies.started(sequence)
        return True

    def _is_being_scored(self, sequence: Sequence) -> bool:
        """Another ending of its context is gathering the same logprobs, and so many that it pays to wait a step."""
        if (num_top := sequence.num_top_of_prompt) is None:
            return False
        worthwhile = max(3 * TOKENS_PER_BLOCK, self._capacity.max_num_batched_tokens // 8)
        num_known = self._kv_cache.prompt_logprobs.num_reusable(sequence.hashes, num_top)
        num_blocks = (num_known + worthwhile) // TOKENS_PER_BLOCK
        unhindered = (each for each in self.running.values() if each.request.priority <= sequence.request.priority)
        others = [each for each in unhindered if each.num_top_of_prompt == num_top]
        return any(sequence.hashes.prompt.shares_blocks(each.hashes.prompt, num_blocks) for each in others)

    def _gather_prompt_logprobs(self, sequence: Sequence, logprobs: list[Logprob]) -> None:
        num_top = sequence.num_top_of_prompt
        assert sequence.prompt_logprobs is not None and num_top is not None
        num_before = len(sequence.prompt_logprobs)
        sequence.prompt_logprobs += logprobs
        self._kv_cache.prompt_logprobs.write(sequence.hashes, num_top, sequence.prompt_logprobs, num_before)

    def _plan_states(self, plan: Plan) -> None:
        for sequence_id, num_tokens in zip(plan.sequence_ids, plan.num_tokens, strict=True):
            sequence = self.running[sequence_id]
            assert sequence.allocation is not None
            end = sequence.num_cached + sequence.num_in_flight
            self._kv_cache.plan_states(sequence.allocation, end - num_tokens, end, plan)

    def _reserve_drafts(self, plan: Plan, most: int) -> None:
        """Drafts get only the budget and the cache that are left over: a draft is never worth a preemption."""
        for row, sequence_id in enumerate(plan.sequence_ids):
            sequence = self.running[sequence_id]
            if not self._takes_drafts(sequence):
                continue
            end = sequence.num_cached + sequence.num_in_flight
            num_drafts = min(most, sequence.max_length - 1 - end, sequence.restart_after - end)
            is_decoding = plan.num_tokens[row] == 1 and end >= sequence.num_tokens
            if is_decoding and num_drafts > 0 and self._grow(sequence, end + num_drafts, plan):
                assert sequence.allocation is not None
                plan.num_drafts[row] = self._kv_cache.plan_draft_states(sequence.allocation, row, num_drafts, plan)
                sequence.num_in_flight += plan.num_drafts[row]

    def _finish_pooled(self, sequence: Sequence, data: bytes) -> None:
        self._totals.prompt_tokens += sequence.num_tokens
        self._totals.cached_tokens += sequence.num_prompt_hits or 0
        sequence.request.append(Pooled(sequence.request_id, sequence.choice, data))
        self.finish(sequence, "stop")

    def _finish_prefill(self, leader: Sequence, event: Tokens) -> None:
        """The prompt is in the prefix cache by the next plan, which is how its other samples come to share it."""
        assert leader.num_prompt_hits is not None
        event.num_cached_tokens, event.prompt_logprobs = leader.num_prompt_hits, leader.prompt_logprobs
        self._totals.prompt_tokens += len(leader.prompt.token_ids)
        self._totals.cached_tokens += leader.num_prompt_hits
        self.on_prefilled(leader)
        self.unblock(reversed(leader.followers), first=True)
        leader.num_prompt_hits, leader.prompt_logprobs, leader.followers = None, None, []


def _is_prefilling(sequence: Sequence) -> bool:
    """The plans so far leave more than its last token uncached."""
    return sequence.num_cached + sequence.num_in_flight + 1 < sequence.num_tokens


def _is_decoding(sequence: Sequence) -> bool:
    """The next plan is to run one token of it, and sample another."""
    return sequence.num_tokens <= sequence.num_cached + sequence.num_in_flight + 1 < sequence.max_length
