"""The operations of LoRA adapters, offered as `Backend.lora`. `PlainLora` is their specification.

An adapter adds `x @ A.T @ B.T` to a product. That is an operation of its own, after the product, so it is the same
whatever the format of the base matrix. The adapters that a batch uses lie in slots, and each token names one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tailrace.engine.kernels.activation import Activation

NO_ADAPTER = -1  # in place of a token's slot
RANK_TILE = 16  # kernels pad an adapter's rank with zeros to a multiple of this

LoraPair = tuple[Tensor, Tensor]  # A, `[rank, inputs]`; and B, `[outputs, rank]`, with the adapter's scale in it


@dataclass(frozen=True, slots=True, eq=False)
class LoraStack:
    """Every slot's matrices for one product. The parts of a fused product, such as q, k and v, each have a pair."""

    inputs: int
    widths: tuple[int, ...]  # the outputs of each part, which lie end to end
    bounds: Tensor  # int32 [parts + 1]: where each part's outputs start, and where the last one's end
    ranks: Tensor  # int32 [slots, parts], padded; 0 where the slot's adapter leaves the part alone
    a: Tensor  # [slots, parts, most rank, inputs], unless the back end has a layout of its own
    b: Tensor  # [slots, outputs, most rank], likewise


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_TILE


class LoraKernels(ABC):
    """One back end's layout of adapters, and its operations on them."""

    device: torch.device
    dtype: torch.dtype  # of adapters' weights

    def new_stack(self, inputs: int, widths: tuple[int, ...], num_slots: int, max_rank: int) -> LoraStack:
        """With every slot empty."""
        bounds = torch.tensor([0, *accumulate(widths)], dtype=torch.int32, device=self.device)
        ranks = torch.zeros(num_slots, len(widths), dtype=torch.int32, device=self.device)
        a, b = self._allocate(inputs, widths, num_slots, padded_rank(max_rank))
        return LoraStack(inputs, widths, bounds, ranks, a, b)

    @abstractmethod
    def _allocate(self, inputs: int, widths: tuple[int, ...], num_slots: int, max_rank: int) -> tuple[Tensor, Tensor]:
        """Zeros for `LoraStack.a` and `b`."""

    @abstractmethod
    def write(self, stack: LoraStack, slot: int, part: int, pair: LoraPair | None) -> None:
        """In place, since tapes and graphs hold the stack's addresses."""

    @abstractmethod
    def add_lora(self, product: Tensor, x: Tensor, stack: LoraStack, token_slots: Tensor) -> Tensor:
        """Add each token's adapter to `product`, in place, and return that. It came from `x`, and may be float32.

        `token_slots` is int32, and may be longer than `x`. A token's bits do not depend on which slot its adapter is
        in, and a token with `NO_ADAPTER` keeps those that it had.
        """

    @abstractmethod
    def activate(self, product: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """What `Backend.activated_linear` does to its product; or `gated_linear`, to a gate and then its partner."""


@dataclass
class PlainLora(LoraKernels):
    """Every token goes through every slot and keeps its own, so nothing here makes the host wait for the device."""

    device: torch.device
    dtype: torch.dtype

    def _allocate(self, inputs: int, widths: tuple[int, ...], num_slots: int, max_rank: int) -> tuple[Tensor, Tensor]:
        a = torch.zeros(num_slots, len(widths), max_rank, inputs, dtype=self.dtype, device=self.device)
        return a, a.new_zeros(num_slots, sum(widths), max_rank)

    def write(self, stack: LoraStack, slot: int, part: int, pair: LoraPair | None) -> None:
        a, b = stack.a[slot, part].zero_(), stack.b[slot].split(list(stack.widths))[part].zero_()
        rank = len(pair[0]) if pair else 0
        stack.ranks[slot, part].fill_(padded_rank(rank))
        if pair:
            a[:rank], b[:, :rank] = pair

    def add_lora(self, product: Tensor, x: Tensor, stack: LoraStack, token_slots: Tensor) -> Tensor:
        is_own = token_slots[: len(x), None] == torch.arange(len(stack.a), device=x.device)
        shrunk = torch.einsum("ti,spri->ptsr", x, stack.a).where(is_own[:, :, None], 0)
        widths = list(stack.widths)
        for outputs, low, b in zip(product.split(widths, dim=1), shrunk, stack.b.split(widths, dim=1), strict=True):
            outputs += torch.einsum("tsr,sor->to", low, b)
        return product

    def activate(self, product: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        return activation.gated(*product.chunk(2, dim=1)) if is_gated else activation(product)
