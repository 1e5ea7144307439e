"""The memory of one layer's cache. `csrc/cache.h` describes the layout."""

import struct

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.caches import FP8, KvCache, narrowed
from tailrace.engine.kernels.memory import lazy_zeros

STRIP = 16
# Torch is slow to move small elements one by one, so blocks are copied as integers that each hold a pair.
PAIR = {torch.bfloat16: torch.int32, FP8: torch.int16}
_SINGLE = {torch.bfloat16: torch.int16, FP8: torch.int8}


def padded_head_dim(head_dim: int) -> int:
    return head_dim + -head_dim % (2 * STRIP)


def _block_shape(num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return num_kv_heads, 2, TOKENS_PER_BLOCK * padded_head_dim(head_dim)


def padded_for_cache(contents: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, and finite as the kernels read it. To them, every FP8 code is."""
    stored = narrowed(contents.cpu(), dtype)
    elements = (stored if dtype == FP8 else stored.nan_to_num(0, 0, 0)).view(_SINGLE[dtype])
    return functional.pad(elements, (0, padded_head_dim(elements.shape[-1]) - elements.shape[-1])).contiguous()


class CpuCache(KvCache):
    """Keys and values in bfloat16 or FP8, interleaved as the products of attention read them."""

    def __init__(self, pages: Tensor, head_dim: int) -> None:
        self._pages, self.num_kv_heads, self.head_dim = pages, pages.shape[1], head_dim
        self.record = struct.pack("P4q", pages.data_ptr(), pages.dtype == FP8, len(pages), self.num_kv_heads, head_dim)
        # A pair is two dimensions of a key, or one dimension of two tokens' values.
        pairs, self._bits = pages.view(PAIR[pages.dtype]), 8 * pages.element_size()
        self._keys = pairs[:, :, 0].unflatten(2, (-1, TOKENS_PER_BLOCK))
        self._values = pairs[:, :, 1].unflatten(2, (-1, TOKENS_PER_BLOCK // 2, STRIP))

    @classmethod
    def of_zeros(cls, num_blocks: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> "CpuCache":
        return cls(lazy_zeros((num_blocks, *_block_shape(num_kv_heads, head_dim)), dtype), head_dim)

    def alias(self, num_kv_heads: int, head_dim: int, first_block: int) -> KvCache:
        return CpuCache(self._pages.view(-1, *_block_shape(num_kv_heads, head_dim))[first_block:], head_dim)

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        keys, values = (stored[:, kv_head].index_select(0, blocks) for stored in (self._keys, self._values))
        dtype = self._pages.dtype
        contents = torch.empty(len(blocks), 2, TOKENS_PER_BLOCK, padded_head_dim(self.head_dim), dtype=_SINGLE[dtype])
        contents[:, 0].view(keys.dtype).copy_(keys.transpose(1, 2))
        pairs = values.transpose(1, 2).flatten(2)
        contents[:, 1, ::2], contents[:, 1, 1::2] = pairs, pairs >> self._bits
        return contents[..., : self.head_dim].contiguous().view(dtype)

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        keys, values = padded_for_cache(contents, self._pages.dtype).unbind(1)
        halves = values.to(self._values.dtype)
        pairs = (halves[:, ::2] & 2**self._bits - 1 | halves[:, 1::2] << self._bits).unflatten(2, (-1, STRIP))
        for stored, given in ((self._keys, keys.view(pairs.dtype)), (self._values, pairs)):
            stored[:, kv_head].index_copy_(0, blocks.long(), given.transpose(1, 2).contiguous())
