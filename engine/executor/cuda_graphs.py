"""Decoding from fixed buffers in a few fixed sizes, so that a whole forward pass can be one CUDA graph.

Every token is given as a sequence of its own, so drafts need no more shapes. Padding tokens write to a spare block.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.input_batch import Inputs, slots_of
from tailrace.engine.executor.sequence import Row
from tailrace.engine.kernels import TOKENS_PER_BLOCK, PagedBatch

Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass]  # the result repeats the pass; what it returns is valid until the next one

_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_LONGEST_ROW = 17  # each token reads its whole context, so prompts are better off with the kernel made for them


class PaddedPasses:
    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        record: Recorder,
        device: torch.device,
        *,
        max_tokens: int,
        max_blocks: int,
        spare_block: int,
    ) -> None:
        self._sizes = _SIZES[: bisect_left(_SIZES, max_tokens) + 1]
        self._spare_block = spare_block
        self._padding = (0, 0, spare_block * TOKENS_PER_BLOCK, 1)  # token, position, slot, context length
        most = max(self._sizes[-1], 4)  # keeps each column aligned to 16 bytes
        self._columns = torch.tensor([[value] * most for value in self._padding], dtype=torch.int32, device=device)
        self._tables = torch.full((most, max_blocks), spare_block, dtype=torch.int32, device=device)
        self._starts = torch.arange(most + 1, dtype=torch.int32, device=device)
        # The largest comes first, so that the others fit in its memory.
        self._passes = {size: record(self._pass(forward, size)) for size in reversed(self._sizes)}

    def covers(self, rows: list[Row]) -> bool:
        lengths = [row.length for row in rows]
        return sum(lengths) <= self._sizes[-1] and max(lengths) <= _LONGEST_ROW

    def load(self, rows: list[Row]) -> Tensor:
        """Fill the buffers, and return the rows' token ids in them."""
        tokens: list[tuple[int, int, int, int]] = []
        for row in rows:
            positions, lengths = (range(start, start + row.length) for start in (row.start, row.start + 1))
            tokens += zip(row.token_ids + row.drafts, positions, slots_of(row), lengths, strict=True)
        size = self._size_for(len(tokens))
        width = min(max(len(row.sequence.blocks) for row in rows), self._tables.shape[1])
        tables, first = np.full((size, width), self._spare_block, np.int32), 0
        for row in rows:
            tables[first : first + row.length, : len(row.sequence.blocks)] = row.sequence.blocks[:width]
            first += row.length
        columns = np.array(tokens + [self._padding] * (size - len(tokens)), np.int32).T.copy()
        self._columns[:, :size] = upload(columns, self._columns.device)
        self._tables[:size, :width] = upload(tables, self._tables.device)
        return self._columns[0, : len(tokens)]

    def run(self, num_tokens: int) -> Tensor:
        return self._passes[self._size_for(num_tokens)]()[:num_tokens]

    def _size_for(self, num_tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, num_tokens)]

    def _pass(self, forward: Callable[[Inputs], Tensor], size: int) -> Pass:
        token_ids, positions, slots, lengths = self._columns[:, :size]
        batch = PagedBatch(positions, slots, self._starts[: size + 1], lengths, self._tables[:size], 1)
        return lambda: forward(Inputs(token_ids, batch))


class GraphRecorder:
    """Captures passes as CUDA graphs in one memory pool. All ranks must capture, and replay, the same ones in turn."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Pass) -> Pass:
        run()  # kernels are compiled, and NCCL connects, outside the capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode would take for a fault.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
