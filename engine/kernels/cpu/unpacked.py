"""Weights of every kind in the terms of csrc/pack.h, one step short of being packed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, float32

from tailrace.engine.kernels.quantized import QuantizedWeight, Weight4

# Activations are rounded to 8 bits in the weights' groups, and a very large one coarsens its whole group. So a larger
# group is cut into parts of this size, each with a copy of its scale.
LARGEST_GROUP = 64
FP8_FACTOR = 256  # see `Fp8` in csrc/formats.h


@dataclass(frozen=True, slots=True)
class Layout:
    """What the halves and members of a `Matrix` of csrc/matrix.h have in common."""

    format: str
    depth: int
    group_size: int
    zero: int = 0
    is_turned: bool = False
    table: bytes = b""


@dataclass(frozen=True, slots=True)
class Unpacked:
    """Tensors are on the CPU and contiguous, and are named as in csrc/matrix.h."""

    layout: Layout
    weights: Tensor
    scales: Tensor | None = None
    group_scales: Tensor | None = None
    group_zeros: Tensor | None = None
    order: Tensor | None = None
    input_scales: Tensor | None = None


def from_quantized(weight: QuantizedWeight) -> Unpacked:
    codes, columns = weight.codes.cpu().contiguous(), weight.columns
    is_one_group = weight.scales.shape[1] == 1
    size = LARGEST_GROUP if is_one_group else math.gcd(weight.group_size, LARGEST_GROUP)
    source_groups = torch.arange(0, columns, size) // weight.group_size
    scales, group_scales = _split_scales(weight.scales.to("cpu", float32))
    zeros = None
    if isinstance(weight, Weight4):
        unit = 1 if all(value % 1 == 0 for value in weight.table) else 0.5
        zero = round(-min(weight.table) / unit)
        layout = Layout("int4", columns, size, zero, table=bytes(round(value / unit) + zero for value in weight.table))
        scales *= unit if weight.output_scales is None else unit * weight.output_scales.cpu()
        zeros = None if weight.zeros is None else weight.zeros.cpu().index_select(1, source_groups)
    elif codes.dtype is torch.int8:
        layout = Layout("grouped_int8", columns, size)
    else:
        layout = Layout("fp8", columns, size)
        # The kernels would read e4m3's NaN as 480, and a NaN must not turn into a plausible number.
        scales = (scales * FP8_FACTOR).masked_fill((codes.view(torch.uint8) & 0x7F).amax(1) == 0x7F, torch.nan)
    return Unpacked(layout, codes, scales, group_scales.index_select(1, source_groups), zeros, weight.order)


def _split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """`[outputs, groups]` as a float32 for each output times a float16 for each group.

    The first is a power of two that centres a row in float16's range, so scales of 16 bits or fewer lose nothing, and
    float32 ones one part in 2,048 at most. A row's only scale stays whole.
    """
    if scales.shape[1] == 1:
        return scales[:, 0].clone(), torch.ones_like(scales, dtype=torch.float16)
    largest = scales.abs().amax(1)
    factors = torch.ldexp(torch.ones_like(largest), largest.clamp_min(1e-30).frexp().exponent - 15)
    return factors.where(largest.isfinite(), torch.nan), (scales / factors[:, None]).half()
