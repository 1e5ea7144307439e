"""A rank's core: a `Plan` in, a `StepResult` out, and no socket. Every rank makes the same calls with the same plans.

A step has three parts. `launch` queues the forward pass, `sample` queues the draw, and `collect` waits for the tokens.
The next step may be launched before this one is collected, but is sampled only after: so the device is never idle,
and yet penalties and grammars always see every earlier token. Steps that overlap in this way carry no drafts.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from tailrace.engine.executor.device_copy import Fence, download
from tailrace.engine.executor.images import Images
from tailrace.engine.executor.input_batch import logits_indices
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.prompt_logprobs import score_prompts
from tailrace.engine.executor.sampling.sampler import Draws, Sampler
from tailrace.engine.executor.sequence import Follower, Row, Sequence
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.spec_decode.speculation import add_drafts
from tailrace.engine.executor.step import Step
from tailrace.ipc.plans import Plan, StepResult


class Executor:
    """Only rank 0 has a sampler and drafters. Call it under `torch.inference_mode`."""

    def __init__(self, runner: ModelRunner, sampler: Sampler | None = None, drafters: Iterable[Drafter] = ()) -> None:
        self._runner, self._sampler, self._drafters = runner, sampler, list(drafters)
        self._images = Images(runner.model)
        self._followers: list[Follower] = [self._images, *self._drafters, *([sampler] if sampler else [])]
        self._sequences: dict[int, Sequence] = {}
        self._last_drawn: Tensor | None = None  # until the host has seen them

    def run(self, plan: Plan) -> StepResult:
        return self.collect(self.sample(self.launch(plan)))

    def launch(self, plan: Plan) -> Step:
        self._update_sequences(plan)
        rows = [self._next_row(*row) for row in zip(plan.sequence_ids, plan.num_tokens, strict=True)]
        step = Step(plan, rows)
        if not rows:
            return step
        add_drafts(rows, plan.num_drafts, self._drafters, self._runner.group, self._runner.device)
        hidden = self._forward(step)
        step.prompt_scores = score_prompts(self._runner, rows, hidden)
        if places := logits_indices(rows):
            step.logits = self._runner.logits(hidden, places)
        return step

    def sample(self, step: Step) -> Step:
        if step.logits is not None:
            rows = [row for row in step.rows if row.samples]
            draws = self._draw(rows, step.logits)
            self._last_drawn = self._runner.group.broadcast(draws.token_ids)
            draws.token_ids = download(self._last_drawn)
            step.logits, step.draws = None, draws
            for place, row in enumerate(rows):
                row.sequence.unseen = place
        step.fence = Fence(self._runner.device)
        return step

    def collect(self, step: Step) -> StepResult:
        assert step.fence is not None
        step.fence.wait()
        result = step.report()
        if step.draws:
            self._last_drawn = None
        for row, token_ids in zip(step.rows, result.token_ids, strict=True):
            if token_ids:
                row.sequence.token_ids += token_ids
                row.sequence.num_cached_tokens += len(token_ids) - 1
                row.sequence.unseen = None
        return result

    def _update_sequences(self, plan: Plan) -> None:
        for sequence_id in plan.ended:
            self._sequences.pop(sequence_id, None)
            for follower in self._followers:
                follower.end(sequence_id)
        for new in plan.started:
            self._sequences[new.sequence_id] = Sequence(new)
            for follower in self._followers:
                follower.start(new)
        for sequence_id, blocks in plan.new_blocks.items():
            self._sequences[sequence_id].blocks.extend(blocks)

    def _next_row(self, sequence_id: int, num_tokens: int) -> Row:
        sequence = self._sequences[sequence_id]
        start = sequence.num_cached_tokens
        assert 0 < num_tokens <= sequence.num_uncached_tokens
        sequence.num_cached_tokens += num_tokens
        token_ids = sequence.token_ids[start : start + num_tokens] or [0]
        return Row(sequence, start, token_ids, sequence.num_uncached_tokens == 0, [])

    def _forward(self, step: Step) -> Tensor:
        runner = self._runner
        if not self._images.are_ahead(step.rows):
            return runner.forward(step.rows, self._last_drawn)
        inputs = runner.inputs(step.rows, self._last_drawn)
        hidden = runner.model.embed(inputs.token_ids)
        step.errors = self._images.insert(hidden, step.rows)
        return runner.model.forward(hidden, inputs.batch, runner.caches)

    def _draw(self, rows: list[Row], logits: Tensor) -> Draws:
        if self._sampler:
            return self._sampler.draw(rows, logits)
        return Draws(logits.new_empty(logits.shape[0], dtype=torch.int64))  # for rank 0's tokens to land in
