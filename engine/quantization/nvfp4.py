"""NVFP4: E2M1 codes, an FP8 scale for every 16 of them, and one more scale for the whole matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import E2M1, Weight4
from tailrace.engine.quantization.scheme import SCALES, Part, Scheme, grouping

GROUP_SIZE = 16


@dataclass(frozen=True)
class Nvfp4(Scheme):
    packed: str  # the names of its parts differ by tool
    global_scale: str
    divides: bool  # by the global scale, instead of multiplying

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        return {
            self.packed: Part((outputs, inputs // 2), (torch.uint8,), dummy=None),
            "weight_scale": Part((outputs, grouping(GROUP_SIZE, inputs)[1]), (torch.float8_e4m3fn,)),
            self.global_scale: Part((1,), SCALES),
        }

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> Weight4:
        codes, overall = tensors[self.packed], tensors[self.global_scale].float()
        return Weight4(
            codes=codes,
            table=E2M1,
            scales=tensors["weight_scale"].to(torch.bfloat16),
            output_scales=(1 / overall if self.divides else overall).expand(len(codes)),
            group_size=grouping(GROUP_SIZE, inputs)[0],
            inputs=inputs,
        )
