"""MXFP4: E2M1 codes, and a power of two for every 32 of them. `quant_method: mxfp4` is gpt-oss's experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import E2M1, Weight4
from tailrace.engine.quantization.format import CheckpointFormat, Rule, named
from tailrace.engine.quantization.scheme import Part, Scheme, powers_of_two

GROUP_SIZE = 32
EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Mxfp4(Scheme):
    packed: str  # the names of its parts differ by tool
    scale: str
    is_blocked: bool  # the codes have a dimension for the groups

    follows_transposed_stacks = False

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        groups = inputs // GROUP_SIZE
        row = (groups, GROUP_SIZE // 2) if self.is_blocked else (inputs // 2,)
        return {
            self.packed: Part((outputs, *row), (torch.uint8,), dummy=None),
            self.scale: Part((outputs, groups), (torch.uint8, torch.float8_e8m0fnu), dummy=EXPONENT_BIAS),
        }

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> Weight4:
        if inputs % GROUP_SIZE:
            raise ValueError(f"its {inputs} inputs are not whole groups of {GROUP_SIZE}")
        codes, scales = tensors[self.packed].flatten(1), powers_of_two(tensors[self.scale])
        return Weight4(codes=codes, table=E2M1, scales=scales, group_size=GROUP_SIZE, inputs=inputs)


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    return CheckpointFormat([Rule(named("experts"), Mxfp4("blocks", "scales", is_blocked=True))])
