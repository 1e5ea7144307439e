"""A rank whose toy model reads its whole context through the block table, so a wrong block gives a wrong token."""

import random
from collections import Counter
from dataclasses import dataclass, field

from tailrace.ipc.generation import Logprob
from tailrace.ipc.kv_transfer import EndWrite, Piece, RankDone, WritePiece
from tailrace.ipc.plans import NewSequence, StepResult
from tailrace.ipc.settings import TOKENS_PER_BLOCK

EOS = 2
VOCABULARY = [EOS, *range(260, 330), 187, 249, 116, 227]  # words, and the four bytes of an emoji


def next_token(context, seed, sample):
    return VOCABULARY[hash((seed, sample, *context)) % len(VOCABULARY)]


def score(context):
    return Logprob(-(hash(tuple(context)) % 1000) / 100, 1)


@dataclass
class _Running:
    new: NewSequence
    num_cached: int
    blocks: list = field(default_factory=list)


class ToyRank:
    def __init__(self, capacity, seed=0, poison=None):
        self.plans = []
        self.running = {}
        self.grammars = {}
        self._capacity = capacity
        self._chance = random.Random(seed)
        self._poison = poison
        self._slots = {}
        self._num_written = Counter()

    def run(self, plan):
        """None, as a dead rank says, once it meets the poisonous token."""
        self.plans.append(plan)
        assert sum(plan.num_tokens) + sum(plan.num_drafts) <= self._capacity.max_num_batched_tokens
        for sequence_id in plan.ended:
            del self.running[sequence_id]
        for new in plan.started:
            assert new.sampling.grammar == self.grammars.get(new.request_id)
            self.running[new.sequence_id] = _Running(new, new.num_cached_tokens)
        for sequence_id, blocks in plan.new_blocks.items():
            assert all(0 <= block < self._capacity.num_blocks for block in blocks)
            self.running[sequence_id].blocks += blocks
        if any(self._poison in self.running[sequence_id].new.token_ids for sequence_id in plan.sequence_ids):
            return None
        result = StepResult(plan.incarnation, plan.step_id, [], {}, {})
        for row, sequence_id in enumerate(plan.sequence_ids):
            self._run_row(self.running[sequence_id], plan.num_tokens[row], plan.num_drafts[row], row, result)
        return result

    def compile_grammar(self, command):
        """It constrains nothing, but must be there when its request runs."""
        if command.grammar is None:
            self.grammars.pop(command.request_id, None)
        else:
            self.grammars[command.request_id] = command.grammar

    def transfer_kv(self, message):
        """The even slots of a block stand for one KV head, and the odd ones for another."""
        if isinstance(message, EndWrite):
            return [RankDone(message.transfer_id, self._num_written.pop(message.transfer_id, 0) == 2)]
        slots = [(block, offset) for block in message.blocks for offset in range(TOKENS_PER_BLOCK)]
        if isinstance(message, WritePiece):
            self._slots.update(zip(slots[message.piece.kv_head :: 2], message.piece.shape, strict=True))
            self._num_written[message.transfer_id] += 1
            return []
        heads = [[self._slots[slot] for slot in slots[head::2]] for head in (0, 1)]
        pieces = [Piece(message.transfer_id, 0, head, "", values, b"") for head, values in enumerate(heads)]
        return [*pieces, RankDone(message.transfer_id, True)]

    def _run_row(self, running, num_tokens, num_drafts, row, result):
        new, start = running.new, running.num_cached
        for _ in range(num_tokens):
            self._cache_next(running)
        if new.scores_prompt:
            ends = range(start + 1, min(running.num_cached + 1, new.num_prompt_tokens))
            result.prompt_logprobs[row] = [score(self._context(running)[:end]) for end in ends]
        sampled, scores = [], []
        if running.num_cached == len(new.token_ids):
            for offset in range(num_drafts):  # drafts that will be rejected are written too
                self._slots[self._slot(running, running.num_cached + offset)] = -1
            for accepted in range(self._chance.randint(0, num_drafts) + 1):
                if accepted:
                    self._cache_next(running)
                context = self._context(running)
                sampled.append(next_token(context, new.seed, new.sample))
                scores.append(score(context))
                new.token_ids.append(sampled[-1])
        result.token_ids.append(sampled)
        if sampled and new.sampling.logprobs is not None:
            result.logprobs[row] = scores

    def _cache_next(self, running):
        self._slots[self._slot(running, running.num_cached)] = running.new.token_ids[running.num_cached]
        running.num_cached += 1

    def _context(self, running):
        return [self._slots[self._slot(running, position)] for position in range(running.num_cached)]

    def _slot(self, running, position):
        return running.blocks[position // TOKENS_PER_BLOCK], position % TOKENS_PER_BLOCK
