"""Forward passes: from a step's rows to hidden states, and from those to logits over the whole vocabulary."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tailrace.engine.executor.block_table import DeviceBlockTable
from tailrace.engine.executor.cache_layout import CacheLayout
from tailrace.engine.executor.cuda_graphs import CudaGraphs, Pass, Recorder
from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.executor.input_batch import InputBatch, Rows
from tailrace.engine.executor.input_buffers import InputBuffers
from tailrace.engine.kernels import PagedBatch
from tailrace.engine.models import Model
from tailrace.ipc.plans import Capacity


class ModelRunner:
    """This rank's part of a model, with its KV cache. It runs rows of `batch`, which a draft model's runner shares."""

    def __init__(self, model: Model, batch: InputBatch, capacity: Capacity) -> None:
        self.model, self.backend, self.group, self.batch = model, model.backend, model.group, batch
        self.device = self.backend.device
        self.spare_block = capacity.pool_size  # no plan names it, so padding and warm-up steps may write there
        self.layout = CacheLayout(model, capacity.windows)
        self.caches = self.layout.new_caches(capacity.pool_size + 1, capacity.num_states + 1)
        self.max_token_id: int | None = None  # if set, larger ids are read as this one
        self._table = DeviceBlockTable(batch.block_table, self.layout.views, batch.num_slots, self.device)
        self._eager = self._new_buffers(1, 1)
        self._graphs: CudaGraphs | None = None
        self._adapter_slots = np.zeros(0, np.int32)  # of each token of the last pass

    def capture_graphs(self, recorder: Recorder, max_tokens: int) -> None:
        """From now on, all but the longest steps replay a recorded pass. None has more than `max_tokens` tokens."""

        def capture(num_tokens: int, max_query_length: int) -> tuple[InputBuffers, Pass]:
            buffers = self._new_buffers(num_tokens, min(num_tokens, self.batch.num_slots))
            paged = buffers.paged_batch(max_query_length)
            return buffers, recorder(lambda: self._run(buffers.token_ids, paged))

        self._graphs = CudaGraphs(capture, max_tokens, self.batch.num_slots)

    def forward(self, rows: Rows, last_drawn: Tensor | None = None) -> Tensor:
        """`[tokens, hidden]`, valid until the next call. `last_drawn` holds the tokens that the host has not seen."""
        if self._graphs and (graph := self._graphs.find(rows)):
            buffers, replay = graph
            self._load(buffers, rows, last_drawn)
            return replay()[: rows.num_tokens]
        return self._run(*self.eager_inputs(rows, last_drawn))

    def eager_inputs(self, rows: Rows, last_drawn: Tensor | None = None) -> tuple[Tensor, PagedBatch]:
        """The rows' token ids and where they stand, with no padding."""
        if self._eager.shape != (shape := (rows.num_tokens, len(rows.slots))):
            self._eager = self._new_buffers(*shape)
        self._load(self._eager, rows, last_drawn)
        return self._eager.token_ids, self._eager.paged_batch(1 if rows.is_plain_decode else int(rows.lengths.max()))

    def logits(self, hidden: Tensor, indices: Indices | None = None) -> Tensor:
        """`[indices, vocabulary]` on rank 0. Other ranks take part, and get only their columns.

        `hidden` is the last pass's, from its first token on, and `indices` ascend.
        """
        if self.model.lora:
            self._select_adapters(self._adapter_slots if indices is None else self._adapter_slots[indices])
        if indices is not None and len(indices) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(indices, self.device))
        ours = self.model.logits(hidden)
        if self.group.size == 1:
            return ours
        widths = [len(shard) for shard in self.model.vocab_ranges]
        padding = max(widths) - ours.shape[1]
        parts = self.group.gather(functional.pad(ours, (0, padding)) if padding else ours.contiguous())
        if parts is None:
            return ours
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _new_buffers(self, num_tokens: int, num_sequences: int) -> InputBuffers:
        return InputBuffers(num_tokens, num_sequences, self._table, self.spare_block)

    def _load(self, buffers: InputBuffers, rows: Rows, last_drawn: Tensor | None) -> None:
        if short := self.model.short_context:
            slots, positions = rows.tokens()
            rows = replace(rows, rotary_rows=positions + short * (self.batch.num_starting_tokens[slots] > short))
        buffers.load(rows, self.max_token_id)
        if self.model.lora:
            self._adapter_slots = self.batch.adapter_slots[rows.slots].repeat(rows.lengths)
            self._select_adapters(self._adapter_slots)
        if last_drawn is not None:
            targets, sources = upload(self.batch.awaited_tokens(rows), self.device)
            buffers.token_ids.index_copy_(0, targets, last_drawn.index_select(0, sources).int())

    def _select_adapters(self, slots: NDArray[np.int32]) -> None:
        assert self.model.lora is not None
        self.model.lora.token_slots[: len(slots)] = upload(slots, self.device)

    def _run(self, token_ids: Tensor, paged: PagedBatch) -> Tensor:
        return self.model.forward(self.model.embed(token_ids), paged, self.caches)
