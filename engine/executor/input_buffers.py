"""The tensors that a forward pass reads. Eager passes, CUDA graphs and CPU tapes all get theirs from here."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch

from tailrace.engine.executor.block_table import DeviceBlockTable
from tailrace.engine.executor.device_copy import Staging
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.kernels import PagedBatch

Column = TypeVar("Column")


@dataclass(frozen=True, slots=True)
class _Columns(Generic[Column]):
    """The columns of a `Staging`, by name: its arrays, or its tensors."""

    token_ids: Column
    positions: Column
    query_starts: Column
    context_lengths: Column
    state_sources: Column
    state_targets: Column
    slot_mappings: tuple[Column, ...]  # by view of the block table

    @classmethod
    def of(cls, columns: list[Column]) -> "_Columns[Column]":
        token_ids, positions, query_starts, context_lengths, sources, targets, *slot_mappings = columns
        return cls(token_ids, positions, query_starts, context_lengths, sources, targets, tuple(slot_mappings))


class InputBuffers:
    """Room for so many tokens and sequences, at fixed addresses. Rows that need less are padded.

    Each row is one sequence, with all of its tokens. The sequences after those own no tokens, and the padding
    tokens belong to no sequence: they write to the spare block, no state hears of them, and their results are garbage.
    """

    def __init__(self, num_tokens: int, num_sequences: int, table: DeviceBlockTable, spare_block: int) -> None:
        self.shape = num_tokens, num_sequences
        self._table, self._spare_slots = table, table.first_slots(spare_block)
        lengths = [num_tokens, num_tokens, num_sequences + 1, num_sequences, num_sequences, num_tokens]
        lengths += [num_tokens] * len(table.tensor)
        self._staging = Staging([(length, torch.int32) for length in lengths], table.tensor.device)
        self._arrays, self._tensors = _Columns.of(self._staging.arrays), _Columns.of(self._staging.tensors)
        self.token_ids = self._tensors.token_ids
        self._block_tables = table.tensor[:, :num_sequences].unbind()
        self._has_states = False
        self._pad(0, 0)
        self._staging.upload()

    def paged_batch(self, max_query_length: int) -> PagedBatch:
        own = self._tensors
        return PagedBatch(
            positions=own.positions,
            slots=own.slot_mappings,
            query_starts=own.query_starts,
            context_lengths=own.context_lengths,
            block_tables=self._block_tables,
            state_sources=own.state_sources,
            state_targets=own.state_targets,
            max_query_length=max_query_length,
        )

    def load(self, rows: Rows, max_token_id: int | None = None) -> None:
        own, num_tokens, num_rows = self._arrays, rows.num_tokens, len(rows.slots)
        where = rows.tokens()
        own.token_ids[:num_tokens] = rows.batch.token_ids[where]
        if max_token_id is not None:
            np.minimum(own.token_ids, max_token_id, out=own.token_ids)
        own.positions[:num_tokens] = where[1] if rows.rotary_rows is None else rows.rotary_rows
        for column, slots in zip(own.slot_mappings, self._table.slot_mapping(*where), strict=True):
            column[:num_tokens] = slots
        own.query_starts[1 : num_rows + 1] = np.add.accumulate(rows.lengths)
        own.context_lengths[:num_rows] = rows.starts + rows.lengths
        if rows.states or self._has_states:
            self._load_states(rows)
        if (num_tokens, num_rows) != self.shape:
            self._pad(num_tokens, num_rows)
        self._staging.upload()
        self._table.update(rows.slots)

    def _load_states(self, rows: Rows) -> None:
        own, self._has_states = self._arrays, rows.states is not None
        own.state_sources[:] = own.state_targets[:] = 0
        if rows.states:
            own.state_sources[: len(rows.slots)] = rows.states.sources
            row, num_tokens, slots = rows.states.targets
            past_end = num_tokens - own.context_lengths[row]  # above 0 for a draft that was not made
            own.state_targets[(own.query_starts[row + 1] - 1 + past_end)[past_end <= 0]] = slots[past_end <= 0]

    def _pad(self, num_tokens: int, num_rows: int) -> None:
        own = self._arrays
        own.token_ids[num_tokens:] = own.positions[num_tokens:] = 0
        for column, spare_slot in zip(own.slot_mappings, self._spare_slots, strict=True):
            column[num_tokens:] = spare_slot
        own.query_starts[num_rows:], own.context_lengths[num_rows:] = num_tokens, 0
