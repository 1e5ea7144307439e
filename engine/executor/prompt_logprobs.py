"""Logprobs of prompt tokens. They are always the model's own, and only a few rows of logits exist at a time."""

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.ipc.plans import NewSequence

_LOGITS_AT_ONCE = 2**22


class PromptLogprobs:
    """Computes them chunk by chunk, for the sequences that ask. Every rank takes part, and rank 0 gets the result."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._num_top: dict[int, int] = {}  # by slot, until its prompt is done

    def start(self, slot: int, new: NewSequence) -> None:
        if new.scores_prompt:
            self._num_top[slot] = new.sampling.prompt_logprobs or 0

    def end(self, slot: int) -> None:
        self._num_top.pop(slot, None)

    def compute(self, rows: Rows, hidden: Tensor) -> dict[int, list[Logprobs]]:
        """By row, for the prompt tokens that follow those computed."""
        logprobs = {}
        for row, slot in rows.among(self._num_top):
            prompt = rows.batch.token_ids[slot, : rows.batch.num_prompt_tokens[slot]]
            if len(following := prompt[rows.starts[row] + 1 :][: rows.lengths[row]].astype(np.int64)):
                logprobs[row] = self._of_tokens(hidden, rows.query_starts[row], following, self._num_top[slot])
            else:
                self.end(slot)
        return logprobs

    def _of_tokens(self, hidden: Tensor, first: int, token_ids: Indices, num_top: int) -> list[Logprobs]:
        runner, parts = self._runner, []
        stride = max(1, _LOGITS_AT_ONCE // runner.model.vocab_size)
        for start in range(0, len(token_ids), stride):
            chosen = upload(token_ids[start : start + stride], runner.device)
            logits = runner.logits(hidden, first + start + np.arange(len(chosen)))
            if runner.group.rank == 0:
                parts.append(Logprobs(runner.backend.log_softmax(logits), chosen, num_top))
        return parts
