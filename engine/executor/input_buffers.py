"""The tensors that a forward pass reads. Eager passes, CUDA graphs and CPU tapes all get theirs from here."""

import numpy as np
import torch

from tailrace.engine.executor.block_table import DeviceBlockTable
from tailrace.engine.executor.device_copy import Staging
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.kernels import TOKENS_PER_BLOCK, PagedBatch
from tailrace.engine.kernels.memory import zeros


class InputBuffers:
    """Room for so many tokens and sequences, at fixed addresses. Rows that need less are padded.

    Each row is one sequence, with all of its tokens. Each padding token is a further sequence, which writes to the
    spare block and whose result is dropped. The sequences that are left after those own no tokens.
    """

    def __init__(self, num_tokens: int, num_sequences: int, table: DeviceBlockTable, spare_block: int) -> None:
        self.shape = num_tokens, num_sequences
        self._table, self._spare_slot = table, spare_block * TOKENS_PER_BLOCK
        lengths = (num_tokens, num_tokens, num_tokens, num_sequences + 1, num_sequences)
        self._staging = Staging([(length, torch.int32) for length in lengths], table.tensor.device)
        self.token_ids = self._staging.tensors[0]
        self._block_tables = table.tensor[:num_sequences]
        self._no_states = zeros((max(self.shape),), torch.int32, table.tensor.device)
        self._pad(0, 0)
        self._staging.upload()

    def paged_batch(self, max_query_length: int) -> PagedBatch:
        _, positions, slot_mapping, query_starts, context_lengths = self._staging.tensors
        states = self._no_states[: self.shape[1]], self._no_states[: self.shape[0]]
        tables = (self._block_tables,)
        return PagedBatch(positions, (slot_mapping,), query_starts, context_lengths, tables, *states, max_query_length)

    def load(self, rows: Rows, max_token_id: int | None = None) -> None:
        token_ids, positions, slot_mapping, query_starts, context_lengths = self._staging.arrays
        batch, num_tokens, num_rows = rows.batch, rows.num_tokens, len(rows.slots)
        where = rows.tokens()
        token_ids[:num_tokens] = batch.token_ids[where]
        if max_token_id is not None:
            np.minimum(token_ids, max_token_id, out=token_ids)
        positions[:num_tokens] = where[1] if rows.rotary_rows is None else rows.rotary_rows
        slot_mapping[:num_tokens] = batch.block_table.slot_mapping(*where)
        query_starts[1 : num_rows + 1] = np.add.accumulate(rows.lengths)
        context_lengths[:num_rows] = rows.starts + rows.lengths
        if (num_tokens, num_rows) != self.shape:
            self._pad(num_tokens, num_rows)
        self._staging.upload()
        self._table.update(rows.slots)

    def _pad(self, num_tokens: int, num_rows: int) -> None:
        token_ids, positions, slot_mapping, query_starts, context_lengths = self._staging.arrays
        token_ids[num_tokens:], positions[num_tokens:], slot_mapping[num_tokens:] = 0, 0, self._spare_slot
        query_starts[num_rows:] = np.minimum(num_tokens + np.arange(len(query_starts) - num_rows), len(token_ids))
        context_lengths[num_rows:] = 1
