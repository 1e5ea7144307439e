"""Logprobs of prompt tokens. They are always the model's own, and only a few rows of logits exist at a time."""

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.engine.executor.sequence import Row

_LOGITS_AT_ONCE = 2**22


def score_prompts(runner: ModelRunner, rows: list[Row], hidden: Tensor) -> dict[int, list[Logprobs]]:
    """By row, for the prompt tokens that follow those computed. Every rank takes part; rank 0 gets the scores."""
    scores, first = {}, 0
    for index, row in enumerate(rows):
        sequence = row.sequence
        if sequence.num_top_of_prompt is not None:
            following = sequence.token_ids[row.start + 1 : min(row.start + 1 + row.length, sequence.num_prompt_tokens)]
            if following:
                scores[index] = _score(runner, hidden[first:], following, sequence.num_top_of_prompt)
        first += row.length
    return scores


def _score(runner: ModelRunner, hidden: Tensor, token_ids: list[int], num_top: int) -> list[Logprobs]:
    scores, stride = [], max(1, _LOGITS_AT_ONCE // runner.model.vocab_size)
    for start in range(0, len(token_ids), stride):
        chosen = upload(np.array(token_ids[start : start + stride]), runner.device)
        logits = runner.logits(hidden[start : start + len(chosen)])
        if runner.group.rank == 0:
            scores.append(Logprobs(runner.backend.log_softmax(logits), chosen, num_top))
    return scores
