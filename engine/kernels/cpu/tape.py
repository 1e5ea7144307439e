"""Replays a forward pass as a list of kernel calls, which is to a CPU what a graph is to CUDA.

A decode step is hundreds of calls of a few microseconds each, and checking and allocating their tensors would take a
good part of it. So the first pass with each number of tokens is recorded, on buffers whose addresses never change.
The kernels and their arguments are the same either way, and so are the bits.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache
from tailrace.engine.kernels.memory import lazy_zeros

MAX_TAPED_TOKENS = 64  # with more, the arithmetic dwarfs the calls


class Buffers:
    """Memory for activations, shared by all tapes. A buffer is lent again as soon as its tensor has been dropped."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def lend(self, tokens: int, width: int) -> Tensor:
        free = self._free[width]
        buffer = free.pop() if free else lazy_zeros((MAX_TAPED_TOKENS, width), torch.float32)
        lent = buffer[:tokens]
        weakref.finalize(lent, free.append, buffer)
        return lent


@dataclass(eq=False)
class Tape:
    caches: list[LayerCache]
    hidden: Tensor
    batch_record: bytearray
    calls: list[Callable[[], object]] = field(default_factory=list)
    result: Tensor = field(init=False)

    def replay(self, hidden: Tensor, batch_record: bytes) -> Tensor:
        self.hidden.copy_(hidden)
        self.batch_record[:] = batch_record
        for call in self.calls:
            call()
        return self.result.clone()
