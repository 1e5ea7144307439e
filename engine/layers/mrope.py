"""M-RoPE: each pair of a head turns by a token's position on one of three axes, which are time, row and column.

Text has the same position on all three, so the attention kernels know only one. For an image's tokens a step composes
rows in a spare part of the rotary table, and gives those rows' numbers as positions.
"""

import torch
from torch import Tensor


class Mrope:
    """The rows of `table` from `first_spare` on are spare. `sections` counts the pairs of each axis."""

    def __init__(self, table: Tensor, first_spare: int, sections: list[int], *, interleaved: bool) -> None:
        self._table, self.first_spare, num_pairs = table, first_spare, table.shape[1] // 2
        if interleaved:
            axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(num_pairs)]
        else:
            axes = [axis % 3 for axis, count in enumerate(sections) for _ in range(count)]
        if len(axes) != num_pairs:
            raise ValueError(f"config.json: mrope_section must add up to {num_pairs}, the pairs that RoPE turns")
        self._axis_of_column = torch.tensor(axes * 2, device=table.device)

    def compose(self, positions: Tensor) -> None:
        """Fills the first spare rows, for int64 `[tokens, 3]` positions."""
        rows = self._table.gather(0, positions[:, self._axis_of_column])
        self._table[self.first_spare : self.first_spare + len(rows)] = rows
