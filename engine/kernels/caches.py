"""The memory that a layer keeps between steps. `ipc/cache_spec.py` says what it holds, and a batch says where."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, so what is too large for it stops at its largest number."""
    return (values.float().clamp(-448, 448) if dtype == FP8 else values).to(dtype)


class LayerCache:
    """One layer's cache on one rank."""

    group: int = 0  # which of a batch's `slots` and `block_tables` are this layer's


class BlockCache(LayerCache, ABC):
    """Something for each token, in blocks of `TOKENS_PER_BLOCK` tokens."""

    @abstractmethod
    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        """One head of the given blocks, as `[blocks, 2 (key, value), TOKENS_PER_BLOCK, head_dim]`.

        Latents count as one head, and come as `[blocks, 1, TOKENS_PER_BLOCK, size]`. No scale is applied.
        """

    @abstractmethod
    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        """The inverse of `read_blocks`. `contents` may have any floating dtype and be on any device."""


class KvCache(BlockCache):
    """Keys and values."""

    @abstractmethod
    def alias(self, num_kv_heads: int, head_dim: int, first_block: int) -> "KvCache":
        """The same memory as a cache of this shape, less its first few blocks. Those must divide it evenly."""


@dataclass(eq=False)
class LatentCache(BlockCache):
    """One vector for each token."""

    latents: Tensor  # [blocks, TOKENS_PER_BLOCK, size]

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        return self.latents[blocks, None]

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        self.latents[blocks] = narrowed(contents[:, 0].to(self.latents.device), self.latents.dtype)


@dataclass(eq=False)
class StateCache(LayerCache):
    """A recurrent layer's states. A batch's `state_sources` and `state_targets` name the rows."""

    states: Tensor  # float32 [slots, size]; slot 0 is zeros, and is never written
