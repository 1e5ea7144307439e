"""Answers plans from a trace, under the same contract as a real rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

from tailrace.engine.replay.trace import Steps
from tailrace.ipc.generation import Logprob
from tailrace.ipc.plans import NewSequence, Plan, StepResult


@dataclass(slots=True)
class _Playing:
    new: NewSequence
    steps: Iterator[list[int]]
    num_uncached: int


class Player:
    """A sequence plays the line that its seed and choice pick, a step at a time, and then EOS."""

    def __init__(self, lines: list[Steps], eos_token_id: int) -> None:
        self._lines = lines
        self._eos_token_id = eos_token_id
        self._playing: dict[int, _Playing] = {}

    def run(self, plan: Plan) -> StepResult:
        for sequence_id in plan.ended:
            del self._playing[sequence_id]
        for new in plan.started:
            line = self._lines[(new.seed + new.choice) % len(self._lines)]
            steps = self._resume(line, len(new.token_ids) - new.num_prompt_tokens)
            self._playing[new.sequence_id] = _Playing(new, steps, len(new.token_ids) - new.num_cached_tokens)
        result = StepResult(plan.incarnation, plan.step_id, [], {}, {})
        for row, (sequence_id, num_tokens) in enumerate(zip(plan.sequence_ids, plan.num_tokens, strict=True)):
            playing = self._playing[sequence_id]
            sampling, start = playing.new.sampling, playing.new.num_prompt_tokens - playing.num_uncached
            playing.num_uncached -= num_tokens
            if playing.new.scores_prompt and playing.num_uncached + num_tokens > 1:
                scored = playing.new.token_ids[start + 1 : start + 1 + num_tokens].tolist()
                result.prompt_logprobs[row] = _certain(scored, sampling.prompt_logprobs)
            if playing.num_uncached:
                result.token_ids.append([])
                continue
            playing.num_uncached = 1
            result.token_ids.append(next(playing.steps))
            if sampling.logprobs is not None:
                result.logprobs[row] = _certain(result.token_ids[row], sampling.logprobs)
        return result

    def _resume(self, line: Steps, num_played: int) -> Iterator[list[int]]:
        for step in line:
            if num_played < len(step) or not num_played:
                yield step[num_played:]
            num_played = max(0, num_played - len(step))
        yield from repeat([self._eos_token_id])


def _certain(token_ids: list[int], num_top: int | None) -> list[Logprob]:
    """A trace has no logits, so each of its tokens gets a probability of 1."""
    return [Logprob(0.0, 1, [token_id], [0.0]) if num_top else Logprob(0.0, 1) for token_id in token_ids]
