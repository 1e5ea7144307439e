"""What GPTQ, AWQ and compressed-tensors share: unsigned integers of 4 or 8 bits, less a zero, times a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import INT4, QuantizedWeight, Weight4, Weight8, pack_nibbles, unpack_nibbles
from tailrace.engine.quantization.scheme import Bits, Scheme, as_bytes, check_group_size, grouping

WORD = (torch.int32,)


@dataclass(frozen=True)
class PackedIntegers(Scheme):
    """Codes are packed in int32 words. If it `is_symmetric`, each zero is the middle of their range."""

    bits: Bits
    group_size: int
    is_symmetric: bool

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        if self.bits == 8 and not self.is_symmetric:
            raise ValueError("its 8-bit weights are asymmetric")

    def num_words(self, codes: int) -> int:
        return -(-codes * self.bits // 32)

    def unpack(self, words: Tensor) -> Tensor:
        """A uint8 for each code along the last dimension, from the lowest bits of a word up."""
        return as_bytes(words) if self.bits == 8 else unpack_nibbles(as_bytes(words))

    def weight(
        self, packed: Tensor, scales: Tensor, zeros: Tensor | None, inputs: int, groups: Tensor | None = None
    ) -> QuantizedWeight:
        """`packed` is each output's codes as bytes. `groups` has each input's group, if the tool stores that."""
        group_size, order = grouping(self.group_size, inputs)[0], None
        packed = packed[:, : inputs * self.bits // 8]
        if inputs * self.bits % 8:
            raise ValueError(f"its number of inputs, {inputs}, is odd")
        if groups is not None and not torch.equal(groups.long(), in_runs := torch.arange(inputs) // group_size):
            order = groups.argsort(stable=True).int()
            if not torch.equal(groups[order].long(), in_runs):
                raise ValueError(f"its g_idx does not put {group_size} inputs in each group")
            packed = packed[:, order] if self.bits == 8 else pack_nibbles(unpack_nibbles(packed)[:, order])
        if zeros is not None and self.is_symmetric and bool((zeros == 1 << self.bits - 1).all()):
            zeros = None
        if self.bits == 4:
            return Weight4(
                codes=packed, table=INT4, scales=scales, zeros=zeros, group_size=group_size, inputs=inputs, order=order
            )
        if zeros is not None:
            raise ValueError("its 8-bit weights are asymmetric")
        codes = (packed ^ 128).view(torch.int8)
        return Weight8(codes=codes, scales=scales.float(), group_size=group_size, inputs=inputs, order=order)
