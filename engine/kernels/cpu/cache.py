"""The memory of one layer's cache. `csrc/cache.h` describes the layout."""

import struct

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.caches import KvCache
from tailrace.engine.kernels.memory import lazy_zeros

STRIP = 16


def padded_head_dim(head_dim: int) -> int:
    return head_dim + -head_dim % (2 * STRIP)


def _block_shape(num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return num_kv_heads, 2, TOKENS_PER_BLOCK * padded_head_dim(head_dim)


class CpuCache(KvCache):
    """Keys and values in bfloat16, interleaved as the products of attention read them."""

    def __init__(self, pages: Tensor, head_dim: int) -> None:
        self._pages, self.num_kv_heads, self.head_dim = pages, pages.shape[1], head_dim
        self.record = struct.pack("P3q", pages.data_ptr(), len(pages), self.num_kv_heads, head_dim)
        # Torch is slow to move 16-bit elements one by one, so blocks are copied as 32-bit words. A word holds two
        # dimensions of a key, or one dimension of two tokens' values.
        words = pages.view(torch.int32)
        self._keys = words[:, :, 0].unflatten(2, (-1, TOKENS_PER_BLOCK))
        self._values = words[:, :, 1].unflatten(2, (-1, TOKENS_PER_BLOCK // 2, STRIP))

    @classmethod
    def of_zeros(cls, num_blocks: int, num_kv_heads: int, head_dim: int) -> "CpuCache":
        return cls(lazy_zeros((num_blocks, *_block_shape(num_kv_heads, head_dim)), torch.bfloat16), head_dim)

    def alias(self, num_kv_heads: int, head_dim: int, first_block: int) -> KvCache:
        return CpuCache(self._pages.view(-1, *_block_shape(num_kv_heads, head_dim))[first_block:], head_dim)

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        keys, values = (stored[:, kv_head].index_select(0, blocks) for stored in (self._keys, self._values))
        contents = torch.empty(len(blocks), 2, TOKENS_PER_BLOCK, padded_head_dim(self.head_dim), dtype=torch.int16)
        contents[:, 0].view(torch.int32).copy_(keys.transpose(1, 2))
        pairs = values.transpose(1, 2).flatten(2)
        contents[:, 1, ::2], contents[:, 1, 1::2] = pairs, pairs >> 16
        return contents.view(torch.bfloat16)[..., : self.head_dim].contiguous()

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        padding = padded_head_dim(self.head_dim) - self.head_dim
        finite = contents.to("cpu", torch.bfloat16).nan_to_num(0, 0, 0)
        keys, values = functional.pad(finite, (0, padding)).contiguous().unbind(1)
        halves = values.view(torch.int16).int()
        pairs = (halves[:, ::2] & 0xFFFF | halves[:, 1::2] << 16).unflatten(2, (-1, STRIP))
        for stored, words in ((self._keys, keys.view(torch.int32)), (self._values, pairs)):
            stored[:, kv_head].index_copy_(0, blocks.long(), words.transpose(1, 2).contiguous())
