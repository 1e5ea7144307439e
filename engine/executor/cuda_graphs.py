"""Forward passes in a few fixed sizes, each of which is one CUDA graph. A step is padded to the next size.

A graph freezes the grids of its kernels, and attention has one grid for steps with a single token in each row and
another for all the rest. So each of the two kinds has graphs of its own, and within a kind only the size counts.
"""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.input_buffers import InputBuffers

Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass]  # the result repeats the pass; what it returns is valid until the next one
Graph = tuple[InputBuffers, Pass]

_DECODE_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
# For drafts and prompts. A longer step keeps the GPU busy for longer than Python takes to launch its kernels.
_MIXED_SIZES = (4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
MAX_GRAPH_TOKENS = _MIXED_SIZES[-1]


class CudaGraphs:
    """The graphs of one model. `capture` makes one from its number of tokens and the most that a row may have."""

    def __init__(self, capture: Callable[[int, int], Graph], max_tokens: int, max_sequences: int) -> None:
        self._decode_sizes = _DECODE_SIZES[: bisect_left(_DECODE_SIZES, min(max_tokens, max_sequences)) + 1]
        self._mixed_sizes = _MIXED_SIZES[: bisect_left(_MIXED_SIZES, max_tokens) + 1]
        keys = [(size, 1) for size in self._decode_sizes] + [(size, size) for size in self._mixed_sizes]
        # The largest comes first, so that the others fit in its memory.
        self._graphs = {key: capture(*key) for key in sorted(keys, reverse=True)}

    def find(self, rows: Rows) -> Graph | None:
        is_decode = rows.num_tokens == len(rows.slots) <= self._decode_sizes[-1]
        sizes = self._decode_sizes if is_decode else self._mixed_sizes
        if rows.num_tokens > sizes[-1]:
            return None
        size = sizes[bisect_left(sizes, rows.num_tokens)]
        return self._graphs[size, 1 if is_decode else size]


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
