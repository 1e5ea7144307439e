"""The cache blocks of the running sequences: by slot on the host, and by row of a step on the device."""

import numpy as np
import torch

from tailrace.engine.executor.cache_layout import TableView
from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.kernels import TOKENS_PER_BLOCK
from tailrace.engine.kernels.memory import zeros


def ragged_range(starts: Indices, lengths: Indices) -> Indices:
    """`range(start, start + length)` for each pair, end to end."""
    shifts: Indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    shifts += np.arange(len(shifts))
    return shifts


class BlockTable:
    """Each slot's blocks in each group, in the order of its tokens. They only grow until the slot is cleared.

    A block that was freed behind a window keeps its entry, which no kernel looks at again.
    """

    def __init__(self, num_slots: int, max_blocks: int, num_groups: int = 1) -> None:
        self.blocks = zeros((num_groups, num_slots, max_blocks), torch.int32).numpy()
        self.num_blocks = np.zeros((num_groups, num_slots), np.int64)
        self.version = num_slots  # counts the changes
        self.cleared_at = np.arange(num_slots)  # as a version, so it differs for every sequence

    def clear(self, slot: int) -> None:
        self.version += 1
        self.num_blocks[:, slot], self.cleared_at[slot] = 0, self.version

    def append(self, slot: int, blocks: list[int], group: int = 0) -> None:
        self.version += 1
        start = self.num_blocks.item(group, slot)
        self.num_blocks[group, slot] = end = start + len(blocks)
        self.blocks[group, slot, start:end] = blocks


class DeviceBlockTable:
    """A `BlockTable` as attention reads it, at a fixed address. Only the entries that change are sent to the device.

    It has one table for each of `views`: the blocks of that view's group, times its stride.
    """

    def __init__(self, source: BlockTable, views: list[TableView], num_rows: int, device: torch.device) -> None:
        self._source = source
        self._groups, self._strides = np.array(views).T[:, :, None]  # each [views, 1]
        self.tensor = zeros((len(views), num_rows, source.blocks.shape[2]), torch.int32, device)
        self._cleared_at = np.zeros(num_rows, np.int64)  # tells which sequence a row holds
        self._num_blocks = np.zeros((len(views), num_rows), np.int64)
        self._slots: Indices | None = None
        self._version = 0

    def first_slots(self, blocks: Indices | int) -> Indices:
        """Where in each view's caches these blocks of the pool begin."""
        slots: Indices = blocks * self._strides * TOKENS_PER_BLOCK
        return slots

    def slot_mapping(self, slots: Indices, positions: Indices) -> Indices:
        """`[views, tokens]`: where the token at each position of each slot is written."""
        columns, offsets = np.divmod(positions, TOKENS_PER_BLOCK)
        return self.first_slots(self._source.blocks[self._groups, slots, columns]) + offsets

    def update(self, slots: Indices) -> None:
        """Make row `i` hold the blocks of `slots[i]`."""
        source, count = self._source, len(slots)
        if slots is self._slots and source.version == self._version:
            return
        self._slots, self._version = slots, source.version
        cleared_at, wanted = source.cleared_at[slots], source.num_blocks[self._groups, slots]
        held = self._num_blocks[:, :count] * (self._cleared_at[:count] == cleared_at)
        self._cleared_at[:count], self._num_blocks[:, :count] = cleared_at, wanted
        (num_views, num_rows, width), missing, device = self.tensor.shape, wanted - held, self.tensor.device
        target_rows = np.arange(num_views)[:, None] * num_rows + np.arange(count)
        source_rows = self._groups * source.blocks.shape[1] + slots
        targets, sources = (
            ragged_range((rows * width + held).ravel(), missing.ravel()) for rows in (target_rows, source_rows)
        )
        blocks = source.blocks.take(sources) * self._strides.astype(np.int32).repeat(missing.sum(1))
        self.tensor.view(-1).index_copy_(0, upload(targets, device), upload(blocks, device))
