"""The rotary positions of sequences whose images stand in grids (`Image.grid`)."""

import numpy as np
import torch

from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.layers.mrope import Mrope
from tailrace.ipc.plans import NewSequence


class MropePositions:
    """An image takes fewer positions than tokens, so after the last one a token's position is its index and a shift."""

    def __init__(self, mrope: Mrope, num_slots: int, device: torch.device) -> None:
        self._mrope, self._device = mrope, device
        self._prefixes: dict[int, Indices] = {}  # by slot: `[tokens, 3]` positions, up to the end of the last image
        self._prefix_lengths, self._shifts = np.zeros((2, num_slots), np.int64)

    def start(self, slot: int, new: NewSequence) -> None:
        parts, length, position = [], 0, 0
        for image in new.images:
            if image.grid:
                text = position + np.arange(image.positions[0] - length)
                position += len(text)
                parts += [text[:, None].repeat(3, axis=1), position + np.indices((1, *image.grid)).reshape(3, -1).T]
                length, position = image.positions[-1] + 1, position + max(image.grid)
        if parts:
            self._prefixes[slot] = np.concatenate(parts)
            self._prefix_lengths[slot], self._shifts[slot] = length, position - length

    def end(self, slot: int) -> None:
        self._prefixes.pop(slot, None)
        self._prefix_lengths[slot] = self._shifts[slot] = 0

    def rotary_rows(self, rows: Rows) -> Indices | None:
        """For `Rows.rotary_rows`. They hold until the next call."""
        if not self._prefixes:
            return None
        slots, indices = rows.tokens()
        result: Indices = indices + self._shifts[slots]
        if (within := np.flatnonzero(rows.starts < self._prefix_lengths[rows.slots])).size:
            parts = [self._prefixes[rows.slots[row]][rows.starts[row] :][: rows.lengths[row]] for row in within]
            self._mrope.compose(upload(positions := np.concatenate(parts), self._device))
            result[indices < self._prefix_lengths[slots]] = self._mrope.first_spare + np.arange(len(positions))
        return result
