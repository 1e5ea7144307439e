"""This rank's part of a model, with its KV cache: rows in, hidden states and whole logits out."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.executor.cuda_graphs import PaddedPasses, Recorder
from tailrace.engine.executor.device_copy import Staging, upload
from tailrace.engine.executor.input_batch import Inputs, build_inputs, fill_unseen
from tailrace.engine.executor.sequence import Row
from tailrace.engine.kernels import Backend
from tailrace.engine.models import Model


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, group: RankGroup, num_blocks: int) -> None:
        self.model, self.backend, self.group = model, backend, group
        self.device = backend.device
        self.spare_block = num_blocks  # no plan names it, so padding and warm-up steps may write there
        self.caches = model.new_caches(num_blocks + 1)
        self._staging = Staging(self.device)
        self._padded: PaddedPasses | None = None

    def record(self, recorder: Recorder, max_tokens: int, max_blocks: int) -> None:
        """From now on, steps of up to `max_tokens` decoded tokens replay a recorded pass."""
        self._padded = PaddedPasses(
            self._pass,
            recorder,
            self.device,
            max_tokens=max_tokens,
            max_blocks=max_blocks,
            spare_block=self.spare_block,
        )

    def forward(self, rows: list[Row], last_drawn: Tensor | None = None) -> Tensor:
        """`[tokens, hidden]`, valid until the next call. `last_drawn` holds the tokens that the host has not seen."""
        if self._padded and self._padded.covers(rows):
            token_ids = self._padded.load(rows)
            if last_drawn is not None:
                fill_unseen(token_ids, rows, last_drawn)
            return self._padded.run(len(token_ids))
        return self._pass(self.inputs(rows, last_drawn))

    def inputs(self, rows: list[Row], last_drawn: Tensor | None = None) -> Inputs:
        return build_inputs(rows, self._staging, last_drawn)

    def logits(self, hidden: Tensor, places: list[int] | None = None) -> Tensor:
        """`[places, vocabulary]` on rank 0; `places` ascend. The other ranks take part, and get only their columns."""
        if places is not None and len(places) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(np.array(places), self.device))
        ours = self.model.logits(hidden)
        if self.group.size == 1:
            return ours
        widths = [len(shard) for shard in self.model.vocab_ranges]
        padding = max(widths) - ours.shape[1]
        parts = self.group.all_gather(functional.pad(ours, (0, padding)) if padding else ours.contiguous())
        if self.group.rank:
            return ours
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _pass(self, inputs: Inputs) -> Tensor:
        return self.model.forward(self.model.embed(inputs.token_ids), inputs.batch, self.caches)
