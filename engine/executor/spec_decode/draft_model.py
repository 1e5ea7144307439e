"""Drafts by a smaller model's greedy choice. It is whole on rank 0, with caches of its own on the target's block ids.

It computes every prompt along with the target, so that a block which the prefix cache hands out is good for both.
While a sequence is not worth drafting for, it falls behind by a few tokens and catches up in one pass.
"""

from dataclasses import dataclass, field
from itertools import accumulate, repeat

from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sequence import Row
from tailrace.engine.executor.spec_decode.drafter import HitRate, StepCost, best_length
from tailrace.ipc.plans import NewSequence

_BELIEF = 0.7
_MAX_LAG = 16


@dataclass(slots=True)
class _Progress:
    num_cached_tokens: int
    rate: HitRate = field(default_factory=lambda: HitRate(_BELIEF))
    guesses: list[int] = field(default_factory=list)
    guessed_from: int = 0

    def score(self, token_ids: list[int]) -> None:
        for guess, token in zip(self.guesses, token_ids[self.guessed_from :], strict=False):
            self.rate.observe(guess == token)
        if not self.guesses:
            self.rate.observe(_BELIEF)  # doubt fades, or a sequence that stopped drafting would never try again
        self.guesses, self.guessed_from = [], len(token_ids)


class ModelDrafter:
    def __init__(self, runner: ModelRunner, cost: StepCost, target_cost: StepCost, target_vocab_size: int) -> None:
        self._runner, self._cost, self._target_cost = runner, cost, target_cost
        self._vocab_size = min(runner.model.vocab_size, target_vocab_size)  # they may be padded differently
        self._progress: dict[int, _Progress] = {}

    def start(self, new: NewSequence) -> None:
        self._progress[new.sequence_id] = _Progress(new.num_cached_tokens)

    def end(self, sequence_id: int) -> None:
        self._progress.pop(sequence_id, None)

    def draft(self, rows: list[Row], limits: list[int]) -> list[list[int]]:
        row_seconds = self._target_cost.per_row(len(rows))
        draft_seconds = self._target_cost.per_token + self._cost.per_row(len(rows))
        work = []
        for row, limit in zip(rows, limits, strict=True):
            progress = self._progress[row.sequence.id]
            progress.score(row.sequence.token_ids)
            wanted = best_length(repeat(progress.rate.value, limit), row_seconds, draft_seconds)
            start = progress.num_cached_tokens = min(progress.num_cached_tokens, row.start)  # less rejected drafts
            if wanted or row.start < row.sequence.num_prompt_tokens or row.start - start >= _MAX_LAG:
                token_ids = row.sequence.token_ids[start : row.start + row.length]
                known = [min(token, self._vocab_size - 1) for token in token_ids]
                work.append((Row(row.sequence, start, known, wanted > 0, []), wanted))
        while work:
            work = self._advance(work)
        return [self._progress[row.sequence.id].guesses for row in rows]

    def _advance(self, work: list[tuple[Row, int]]) -> list[tuple[Row, int]]:
        """One pass over rows, each with the number of guesses still wanted of it. Returns what is left to do."""
        rows = [row for row, _ in work]
        hidden = self._runner.forward(rows)
        for row in rows:
            self._progress[row.sequence.id].num_cached_tokens = row.start + row.length
        ends = accumulate(row.length for row in rows)
        if not (places := [end - 1 for end, row in zip(ends, rows, strict=True) if row.samples]):
            return []
        guesses = self._runner.logits(hidden, places)[:, : self._vocab_size].argmax(1).tolist()
        left = []
        for (row, wanted), guess in zip((each for each in work if each[0].samples), guesses, strict=True):
            self._progress[row.sequence.id].guesses.append(guess)
            if wanted > 1:
                left.append((Row(row.sequence, row.start + row.length, [guess], True, []), wanted - 1))
        return left
