"""A `Plan` in, a `StepResult` out, and no socket. Every rank makes the same calls with the same plans.

A step has three parts. `launch` queues the forward pass, `sample` queues the draw, and `collect` waits for the tokens.
The next step may be launched before this one is collected, but is sampled only after: so the device is never idle,
and yet penalties and grammars always see every earlier token. Steps that overlap in this way carry no drafts.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.executor.device_copy import Fence, download
from tailrace.engine.executor.images import ImageEmbeddings
from tailrace.engine.executor.input_batch import Rows, RowStates, SequenceListener
from tailrace.engine.executor.lora.active import ActiveAdapters
from tailrace.engine.executor.lora.store import AdapterStore
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.mrope_positions import MropePositions
from tailrace.engine.executor.pooler import Pooler
from tailrace.engine.executor.prompt_logprobs import PromptLogprobs
from tailrace.engine.executor.sampling.sampler import Sampler, SamplerOutput
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.spec_decode.speculation import add_drafts
from tailrace.engine.executor.step import Step
from tailrace.ipc.plans import Plan, StepResult


class Executor:
    """Runs plans on one rank. Only rank 0 has a sampler, drafters and adapters. Call it in inference mode."""

    def __init__(
        self,
        runner: ModelRunner,
        sampler: Sampler | None = None,
        drafters: Iterable[Drafter] = (),
        adapters: AdapterStore | None = None,
    ) -> None:
        self._runner, self._batch, self._sampler, self._drafters = runner, runner.batch, sampler, list(drafters)
        self._images, self._prompt_logprobs = ImageEmbeddings(runner.model), PromptLogprobs(runner)
        self._listeners: list[SequenceListener] = [self._images, self._prompt_logprobs, *self._drafters]
        self._mrope: MropePositions | None = None
        if (tower := runner.model.tower) and tower.mrope:
            self._mrope = MropePositions(tower.mrope, runner.batch.num_slots, runner.device)
            self._listeners.append(self._mrope)
        self._adapters = ActiveAdapters(runner.model, runner.batch, adapters) if runner.model.lora else None
        if self._adapters:
            self._listeners.append(self._adapters)
        self._pooler = Pooler(runner, head) if (head := runner.model.pooling_head) else None
        if self._pooler:
            self._listeners.append(self._pooler)
        if sampler:
            self._listeners.append(sampler)
        self._last_drawn: Tensor | None = None  # the last step's tokens on the device, until the host has seen them

    def run(self, plan: Plan) -> StepResult:
        return self.collect(self.sample(self.launch(plan)))

    def launch(self, plan: Plan) -> Step:
        self._update_sequences(plan)
        step = Step(plan)
        if not plan.sequence_ids:
            return step
        rows = step.rows = self._batch.next_rows(plan.sequence_ids, plan.num_tokens)
        if plan.state_sources:
            rows.states = RowStates(np.array(plan.state_sources), np.array(plan.state_targets).T)
        add_drafts(rows, plan.num_drafts, self._drafters, self._runner.group, self._runner.device)
        hidden = self._forward(step, rows)
        if self._pooler:
            step.pooled = self._pooler.pool(rows, hidden)
            return step
        if self._adapters:
            step.errors |= self._adapters.errors(rows)
        step.prompt_logprobs = self._prompt_logprobs.compute(rows, hidden)
        if rows.is_plain_decode:
            step.logits = self._runner.logits(hidden)
        elif len(indices := rows.logits_indices()):
            step.logits = self._runner.logits(hidden, indices)
        return step

    def sample(self, step: Step) -> Step:
        if step.rows and step.logits is not None:
            sampled = self._sample(step.rows, step.logits)
            self._last_drawn = self._runner.group.broadcast(sampled.token_ids)
            sampled.token_ids = download(self._last_drawn)
            step.logits, step.sampled = None, sampled
            self._batch.await_tokens(step.rows)
        step.fence = Fence(self._runner.device)
        return step

    def collect(self, step: Step) -> StepResult:
        assert step.fence is not None
        step.fence.wait()
        if step.sampled:
            self._last_drawn = None
        return step.finish()

    def _update_sequences(self, plan: Plan) -> None:
        batch = self._batch
        for sequence_id in (*plan.ended, *(new.sequence_id for new in plan.started)):  # starting an id again resets it
            if sequence_id in batch.slot_of:
                slot = batch.remove(sequence_id)
                for listener in self._listeners:
                    listener.end(slot)
        for new in plan.started:
            slot = batch.add(new)
            for listener in self._listeners:
                listener.start(slot, new)
        for sequence_id, group, blocks in plan.new_blocks:
            batch.block_table.append(batch.slot_of[sequence_id], blocks, group)

    def _forward(self, step: Step, rows: Rows) -> Tensor:
        runner = self._runner
        if self._mrope:
            rows.rotary_rows = self._mrope.rotary_rows(rows)
        if self._pooler:
            rows.rotary_rows = self._pooler.position_rows(rows)
        if not self._images.are_pending(rows):
            return runner.forward(rows, self._last_drawn)
        token_ids, paged = runner.eager_inputs(rows, self._last_drawn)
        hidden = runner.model.embed(token_ids)
        paged = replace(paged, last_visible=self._images.last_visible(rows))
        step.errors = self._images.insert(hidden, rows)
        return runner.model.forward(hidden, paged, runner.caches)

    def _sample(self, rows: Rows, logits: Tensor) -> SamplerOutput:
        if self._sampler:
            return self._sampler.sample(rows, logits)
        return SamplerOutput(logits.new_empty(logits.shape[0], dtype=torch.int64))  # to receive rank 0's tokens
