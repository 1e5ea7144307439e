"""The cache blocks of the running sequences: by slot on the host, and by row of a step on the device."""

import numpy as np
import torch

from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.kernels import TOKENS_PER_BLOCK
from tailrace.engine.kernels.memory import zeros


def ragged_range(starts: Indices, lengths: Indices) -> Indices:
    """`range(start, start + length)` for each pair, end to end."""
    shifts: Indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    shifts += np.arange(len(shifts))
    return shifts


class BlockTable:
    """Each slot's blocks, in the order of its tokens. They only grow until the slot is cleared."""

    def __init__(self, num_slots: int, max_blocks: int) -> None:
        self.blocks = zeros((num_slots, max_blocks), torch.int32).numpy()
        self.num_blocks = np.zeros(num_slots, np.int64)
        self.version = 0  # counts the changes
        self.cleared_at = -1 - np.arange(num_slots)  # as a version, so it differs for every sequence

    def clear(self, slot: int) -> None:
        self.version += 1
        self.num_blocks[slot], self.cleared_at[slot] = 0, self.version

    def append(self, slot: int, blocks: list[int]) -> None:
        self.version += 1
        start = self.num_blocks.item(slot)
        self.num_blocks[slot] = end = start + len(blocks)
        self.blocks[slot, start:end] = blocks

    def slot_mapping(self, slots: Indices, positions: Indices) -> Indices:
        """Where in the cache the token at each position of each slot is written."""
        columns, offsets = np.divmod(positions, TOKENS_PER_BLOCK)
        mapping: Indices = self.blocks[slots, columns] * TOKENS_PER_BLOCK + offsets
        return mapping


class DeviceBlockTable:
    """A `BlockTable` as attention reads it, at a fixed address. Only the entries that change are sent to the device."""

    def __init__(self, source: BlockTable, num_rows: int, device: torch.device) -> None:
        self._source = source
        self.tensor = zeros((num_rows, source.blocks.shape[1]), torch.int32, device)
        self._cleared_at = np.zeros(num_rows, np.int64)  # tells which sequence a row holds
        self._num_blocks = np.zeros(num_rows, np.int64)
        self._slots: Indices | None = None
        self._version = 0

    def update(self, slots: Indices) -> None:
        """Make row `i` hold the blocks of `slots[i]`."""
        source, count = self._source, len(slots)
        if slots is self._slots and source.version == self._version:
            return
        self._slots, self._version = slots, source.version
        cleared_at, wanted = source.cleared_at[slots], source.num_blocks[slots]
        held = self._num_blocks[:count] * (self._cleared_at[:count] == cleared_at)
        self._cleared_at[:count], self._num_blocks[:count] = cleared_at, wanted
        missing, width, device = wanted - held, self.tensor.shape[1], self.tensor.device
        targets = ragged_range(np.arange(count) * width + held, missing)
        blocks = source.blocks.take(ragged_range(slots * width + held, missing))
        self.tensor.view(-1).index_copy_(0, upload(targets, device), upload(blocks, device))
