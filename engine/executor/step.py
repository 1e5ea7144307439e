"""One plan on its way through a rank: launched, then sampled, then collected."""

from dataclasses import dataclass, field

from torch import Tensor

from tailrace.engine.executor.device_copy import Fence
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.engine.executor.sampling.sampler import Draws
from tailrace.engine.executor.sequence import Row
from tailrace.ipc.plans import Plan, StepResult


@dataclass(slots=True)
class Step:
    plan: Plan
    rows: list[Row]
    errors: dict[int, str] = field(default_factory=dict)  # by row
    prompt_scores: dict[int, list[Logprobs]] = field(default_factory=dict)  # by row
    logits: Tensor | None = None  # from launch to sampling, if a row samples
    draws: Draws | None = None  # from sampling on; its tokens are the host's copy
    fence: Fence | None = None  # from sampling on

    def report(self) -> StepResult:
        """Only once the fence is passed."""
        result = StepResult(self.plan.incarnation, self.plan.step_id, errors=self.errors)
        drawn = self.draws.token_ids.tolist() if self.draws else []
        logprobs = self.draws.read_logprobs() if self.draws else {}
        errors = self.draws.errors if self.draws else {}
        first = 0
        for index, row in enumerate(self.rows):
            token_ids = row.accept(drawn[first : first + row.num_draws])
            if token_ids and first in errors:
                result.errors.setdefault(index, errors[first])
            result.token_ids.append(token_ids)
            if token_ids and first in logprobs:
                result.logprobs[index] = [logprobs[draw] for draw in range(first, first + len(token_ids))]
            if row.drafts:
                result.num_drafts += len(row.drafts)
                result.num_accepted_drafts += len(token_ids) - 1
            first += row.num_draws
        for index, scores in self.prompt_scores.items():
            result.prompt_logprobs[index] = [logprob for part in scores for logprob in part.read()]
        return result
