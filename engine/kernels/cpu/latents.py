"""The memory of one layer's latents. `csrc/latents.h` describes the layout."""

import struct

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.caches import BlockCache
from tailrace.engine.kernels.cpu.cache import padded_head_dim
from tailrace.engine.kernels.memory import lazy_zeros


class CpuLatentCache(BlockCache):
    """Latents in bfloat16, as 32-bit words that each hold two dimensions of one token."""

    def __init__(self, num_blocks: int, size: int) -> None:
        self.size = size
        self._words = lazy_zeros((num_blocks, padded_head_dim(size) // 2, TOKENS_PER_BLOCK), torch.int32)
        self.record = struct.pack("P2q", self._words.data_ptr(), num_blocks, size)

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        latents = self._words.index_select(0, blocks).transpose(1, 2).contiguous().view(torch.bfloat16)
        return latents[:, None, :, : self.size].contiguous()

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        latents = contents[:, 0].to("cpu", torch.bfloat16).nan_to_num(0, 0, 0)
        words = functional.pad(latents, (0, padded_head_dim(self.size) - self.size)).contiguous().view(torch.int32)
        self._words.index_copy_(0, blocks.long(), words.transpose(1, 2).contiguous())
