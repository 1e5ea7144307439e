"""From a step's hidden states to one vector or score for each prompt that the step completes.

Each prompt's states are added in the order of its tokens, so a result does not depend on the rest of the batch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.executor.block_table import ragged_range
from tailrace.engine.executor.device_copy import Indices, download, upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.layers.pooling import Classifier, PoolingHead
from tailrace.engine.models.bert import Encoder
from tailrace.ipc.plans import NewSequence, StepResult
from tailrace.ipc.pooling import PoolingMode, Segments

_NOT_FINITE = "the model's result for this input is not finite; if its activations overflow, use a wider --dtype"


@dataclass(frozen=True, slots=True)
class PoolerOutput:
    """The vectors of the rows whose prompts a step has completed."""

    rows: list[int]
    vectors: Tensor  # float32 [rows, width]: the host's copy, which may be read once the step's fence is passed
    classifier: Classifier | None

    def report(self, result: StepResult) -> None:
        vectors = self.classifier(self.vectors.numpy()) if self.classifier else self.vectors.numpy()
        for row, vector in zip(self.rows, vectors, strict=True):
            if np.isfinite(vector).all():
                result.pooled[row] = vector.tobytes()
            else:
                result.errors[row] = _NOT_FINITE


class Pooler:
    """Takes the sampler's place. Every rank calls it, and rank 0 gets the result."""

    def __init__(self, runner: ModelRunner, head: PoolingHead) -> None:
        self._runner, self._head = runner, head
        self._segments: dict[int, Segments] = {}  # by slot

    def start(self, slot: int, new: NewSequence) -> None:
        self._segments[slot] = new.segments or Segments()

    def end(self, slot: int) -> None:
        del self._segments[slot]

    def position_rows(self, rows: Rows) -> Indices | None:
        """For an encoder, whose every row is a whole prompt."""
        if not isinstance(model := self._runner.model, Encoder):
            return None
        prompts = zip(rows.slots.tolist(), rows.lengths.tolist(), strict=True)
        token_ids, segments = rows.batch.token_ids, self._segments
        return np.concatenate([model.position_rows(token_ids[at, :n], segments[at].second_text) for at, n in prompts])

    def pool(self, rows: Rows, hidden: Tensor) -> PoolerOutput | None:
        [complete] = rows.samples.nonzero()
        if not len(complete):
            return None
        pooling, is_reported = self._head.pooling, self._runner.group.rank == 0
        if pooling.answer_tokens:
            logits, (no, yes) = self._runner.logits(hidden, rows.logits_indices()), pooling.answer_tokens
            vectors = (logits[:, yes] - logits[:, no])[:, None] if is_reported else None
        else:
            vectors = self._vectors(rows, complete, hidden) if is_reported else None
        return None if vectors is None else PoolerOutput(complete.tolist(), download(vectors), self._head.classifier)

    def _vectors(self, rows: Rows, complete: Indices, hidden: Tensor) -> Tensor:
        starts, lengths = rows.query_starts[complete], rows.lengths[complete]
        skipped = np.array([self._segments[slot].first_pooled for slot in rows.slots[complete].tolist()])
        vectors = torch.cat([_pool(mode, hidden, starts, skipped, lengths) for mode in self._head.pooling.modes], dim=1)
        for dense in self._head.dense:
            vectors = dense(vectors)
        return vectors


def _pool(mode: PoolingMode, hidden: Tensor, starts: Indices, skipped: Indices, lengths: Indices) -> Tensor:
    """Of the rows of `hidden` that each prompt has from `starts` on, less its first `skipped`."""
    device, counts = hidden.device, lengths - skipped
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, upload(starts + (skipped if mode == "cls" else lengths - 1), device)).float()
    tokens, offsets = upload(ragged_range(starts + skipped, counts), device), upload(counts.cumsum() - counts, device)
    if mode == "max":
        return functional.embedding_bag(tokens, hidden.float(), offsets, mode="max")
    if mode == "weightedmean":  # by position, from 1
        weights = ragged_range(skipped + 1, counts) / (counts * (skipped + 1 + lengths) / 2).repeat(counts)
    else:
        weights = 1 / (counts if mode == "mean" else np.sqrt(counts)).repeat(counts)
    per_token = upload(weights.astype(np.float32), device)
    return functional.embedding_bag(tokens, hidden.float(), offsets, mode="sum", per_sample_weights=per_token)
