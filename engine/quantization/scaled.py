"""A byte for each weight, FP8 or INT8, times a scale for each tensor, output, group or block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import Weight8
from tailrace.engine.quantization.scheme import (
    SCALES,
    WHOLE_ROW,
    Part,
    Scheme,
    check_group_size,
    grouping,
    powers_of_two,
)

E8M0 = (torch.float8_e8m0fnu, torch.uint8)
Block = tuple[int, int]  # the outputs and inputs that share a scale
BY_TENSOR, BY_CHANNEL = (WHOLE_ROW, WHOLE_ROW), (1, WHOLE_ROW)


@dataclass(frozen=True)
class ScaledBytes(Scheme):
    dtype: torch.dtype
    block: Block
    scale: str = "weight_scale"

    def __post_init__(self) -> None:
        if self.block[0] < 1 and self.block != BY_TENSOR:
            raise ValueError(f"a block of {list(self.block)} is empty")
        check_group_size(self.block[1])

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        blocks = grouping(self.block[0], outputs)[1], grouping(self.block[1], inputs)[1]
        return {
            "weight": Part((outputs, inputs), (self.dtype,), dummy=None),
            self.scale: Part(blocks, (*SCALES, *E8M0)),
            "weight_zero_point": Part(blocks, (self.dtype, *SCALES), is_optional=True),  # zeros, from older tools
        }

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> Weight8:
        codes, scales = tensors["weight"], tensors[self.scale]
        if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
            raise ValueError("its 8-bit weights are asymmetric")
        scales = (powers_of_two(scales) if scales.dtype in E8M0 else scales).float()
        scales = scales.repeat_interleave(grouping(self.block[0], len(codes))[0], dim=0)[: len(codes)]
        return Weight8(codes=codes, scales=scales, group_size=grouping(self.block[1], inputs)[0], inputs=inputs)
