"""One plan on its way through a rank: launched, then sampled, then collected."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import Fence
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.pooler import PoolerOutput
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.engine.executor.sampling.sampler import FAILED, SamplerOutput
from tailrace.ipc.plans import Plan, StepResult


@dataclass(slots=True)
class Step:
    """What `Executor.launch`, `sample` and `collect` hand on to each other."""

    plan: Plan
    rows: Rows | None = None  # None if the plan has none
    errors: dict[int, str] = field(default_factory=dict)  # by row
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by row
    logits: Tensor | None = None  # from launch to sampling, if a row samples
    sampled: SamplerOutput | None = None  # from sampling on; its tokens are the host's copy
    pooled: PoolerOutput | None = None  # in place of those two, if the model pools
    fence: Fence | None = None  # from sampling on

    def finish(self) -> StepResult:
        """Append the drawn tokens to their sequences, and report them. Only once the fence is passed."""
        result = StepResult(self.plan.incarnation, self.plan.step_id, errors=self.errors)
        if self.rows and self.sampled:
            _take_tokens(self.rows, self.sampled, result)
            _take_logprobs(self.rows, self.sampled, result)
            result.errors = self.sampled.errors | self.errors
            if self.sampled.peaks is not None:
                result.broken_rows = _broken_rows(self.rows, self.sampled.peaks)
        else:
            result.token_ids = [[] for _ in self.plan.sequence_ids]
        if self.pooled:
            self.pooled.report(result)
        for row, parts in self.prompt_logprobs.items():
            result.prompt_logprobs[row] = [logprob for part in parts for logprob in part.read()]
        return result


def _take_tokens(rows: Rows, sampled: SamplerOutput, result: StepResult) -> None:
    drawn = sampled.token_ids.numpy()
    firsts = drawn[rows.first_draws[rows.samples]] if rows.drafts else drawn
    rows.batch.append_tokens(firsts)
    result.token_ids = firsts[:, None].tolist()
    if rows.is_plain_decode:
        return
    for row in np.flatnonzero(~rows.samples).tolist():
        result.token_ids.insert(row, [])
    first_draws = rows.first_draws
    for row, drafts in rows.drafts.items():
        further = _after_accepted(drafts, drawn[first_draws[row] :][: 1 + len(drafts)].tolist())
        rows.batch.append_accepted(rows.slots[row], further)
        result.token_ids[row] += further
        result.num_drafts += len(drafts)
        result.num_accepted_drafts += len(further)


def _after_accepted(drafts: list[int], drawn: list[int]) -> list[int]:
    """While the draws equal the drafts, the next draw is the one that a later step would have made."""
    count = 0
    while count < len(drafts) and drawn[count] == drafts[count] and drawn[count + 1] != FAILED:
        count += 1
    return drawn[1 : count + 1]


def _broken_rows(rows: Rows, peaks: Tensor) -> list[int]:
    is_sound = np.isfinite(peaks.numpy())
    if is_sound.all():
        return []
    sampling = np.flatnonzero(rows.samples)
    return list(map(int, sampling[~np.logical_and.reduceat(is_sound, rows.first_draws[sampling])]))


def _take_logprobs(rows: Rows, sampled: SamplerOutput, result: StepResult) -> None:
    if sampled.logprobs:
        by_draw = sampled.read_logprobs()
        for row, (first, token_ids) in enumerate(zip(rows.first_draws.tolist(), result.token_ids, strict=True)):
            if token_ids and first in by_draw:
                result.logprobs[row] = [by_draw[first + ahead] for ahead in range(len(token_ids))]
