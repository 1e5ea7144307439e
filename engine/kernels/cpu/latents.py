"""The memory of one layer's latents. `csrc/latents.h` describes the layout."""

import struct

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.caches import FP8, BlockCache
from tailrace.engine.kernels.cpu.cache import PAIR, padded_for_cache, padded_head_dim
from tailrace.engine.kernels.memory import lazy_zeros


class CpuLatentCache(BlockCache):
    """Latents in bfloat16 or FP8, as integers that each hold two dimensions of one token."""

    def __init__(self, num_blocks: int, size: int, dtype: torch.dtype) -> None:
        self.size, self._dtype = size, dtype
        self._pairs = lazy_zeros((num_blocks, padded_head_dim(size) // 2, TOKENS_PER_BLOCK), PAIR[dtype])
        self.record = struct.pack("P3q", self._pairs.data_ptr(), dtype == FP8, num_blocks, size)

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        latents = self._pairs.index_select(0, blocks).transpose(1, 2).contiguous().view(self._dtype)
        return latents[:, None, :, : self.size].contiguous()

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        pairs = padded_for_cache(contents[:, 0], self._dtype).view(self._pairs.dtype)
        self._pairs.index_copy_(0, blocks.long(), pairs.transpose(1, 2).contiguous())
