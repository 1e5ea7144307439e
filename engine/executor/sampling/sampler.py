"""One batched draw a step. A request with no rules and no logprobs costs one random number."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import Staging, upload
from tailrace.engine.executor.sampling.edits import Edits, LogitsProcessor
from tailrace.engine.executor.sampling.logits_processors import rules_for
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.engine.executor.sampling.randomness import stream_key, uniform
from tailrace.engine.executor.sequence import FAILED, Row
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.engine.kernels import Backend
from tailrace.engine.kernels.plain import cut_logits
from tailrace.ipc.generation import Logprob
from tailrace.ipc.plans import NewSequence

# Beyond these a temperature changes no draw, and dividing by it could overflow.
_COLDEST, _HOTTEST = 1e-6, 1e20


class SamplingState:
    """How one sequence draws its tokens."""

    def __init__(self, new: NewSequence, rules: list[LogitsProcessor]) -> None:
        sampling = new.sampling
        temperature = 0 if sampling.temperature < _COLDEST else min(sampling.temperature, _HOTTEST)
        top_k = min(max(sampling.top_k, 0), 2**31 - 1)
        self.cuts = (temperature, top_k, max(sampling.top_p, 1e-9), sampling.min_p) if temperature else (0, 0, 1, 0)
        self.key = stream_key(new.seed, new.sample)
        self.rules = rules
        self.num_top = sampling.logprobs


@dataclass(slots=True)
class Draws:
    """What a step drew: one token for each row of its logits."""

    token_ids: Tensor
    errors: dict[int, str] = field(default_factory=dict)
    scores: list[tuple[list[int], Logprobs]] = field(default_factory=list)  # each with the draws that it covers

    def read_logprobs(self) -> dict[int, Logprob]:
        return {draw: each for draws, scores in self.scores for draw, each in zip(draws, scores.read(), strict=True)}


class Sampler:
    """It asks `constraints` for a sequence's rule, so they must hear of the sequence first."""

    def __init__(
        self,
        backend: Backend,
        eos_token_ids: list[int],
        constraints: Constraints | None = None,
        *,
        reports_processed: bool = False,
    ) -> None:
        self._backend = backend
        self._eos_token_ids = eos_token_ids
        self._constraints = constraints
        self._reports_processed = reports_processed
        self._staging = Staging(backend.device)
        self._recipes: dict[int, SamplingState] = {}

    def start(self, new: NewSequence) -> None:
        rules = rules_for(new, self._eos_token_ids)
        if self._constraints and (constraint := self._constraints.rule_for(new.sequence_id)):
            rules.append(constraint)
        self._recipes[new.sequence_id] = SamplingState(new, rules)

    def end(self, sequence_id: int) -> None:
        self._recipes.pop(sequence_id, None)

    def draw(self, rows: list[Row], logits: Tensor) -> Draws:
        """`logits` has a row for each draw of `rows`, and is overwritten. The host must have seen every token."""
        table: list[tuple[float, ...]] = []
        edits = Edits(logits.shape[1])
        scored: dict[int, list[int]] = defaultdict(list)  # by the number of top tokens
        has_rules = False
        for row in rows:
            recipe, token_ids, first = self._recipes[row.sequence.id], row.sequence.token_ids, len(table)
            table += [(*recipe.cuts, uniform(recipe.key, len(token_ids) + ahead)) for ahead in range(row.num_draws)]
            for rule in recipe.rules:
                rule.edit(edits, first, token_ids, row.drafts)
                has_rules = True
            if recipe.num_top is not None:
                scored[recipe.num_top] += range(first, len(table))

        settings = self._upload(table)
        picks = [upload(np.array(draws), logits.device) for draws in scored.values()]
        kept = [logits.index_select(0, pick) for pick in picks if not self._reports_processed]
        if has_rules:
            edits.apply(logits)
        if self._reports_processed:
            kept = [cut_logits(logits[pick], *(column[pick] for column in settings[:4])) for pick in picks]
        drawn = Draws(self._backend.sample(logits, *settings), edits.errors)
        for (num_top, draws), pick, rows_kept in zip(scored.items(), picks, kept, strict=True):
            drawn.scores.append((draws, Logprobs(self._backend.log_softmax(rows_kept), drawn.token_ids[pick], num_top)))
        if edits.errors:
            firsts = accumulate((row.num_draws for row in rows), initial=0)
            for draw in edits.errors.keys() - firsts:
                drawn.token_ids[draw] = FAILED
        return drawn

    def _upload(self, table: list[tuple[float, ...]]) -> list[Tensor]:
        columns = [array(kind, column) for kind, column in zip("fifff", zip(*table, strict=True), strict=True)]
        return self._staging.upload(columns, [(len(table),)] * len(columns))
