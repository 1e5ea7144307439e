"""Seeded quantized weights of every kind, for any back end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights
from tailrace.engine.kernels.quantized import E2M1, INT4, Weight4, Weight8
from tests.engine.kernels.cases import normal

# With a scale of 16 bits, or of 8 in the FP4 formats, and a zero of 4.
BITS_ON_DISK = {"int4": 4 + 16 / 128, "int4 by channel": 4, "int4 with zeros": 4 + 20 / 32, "mxfp4": 4 + 8 / 32}
BITS_ON_DISK |= {"nvfp4": 4 + 8 / 16, "int8": 8, "fp8": 8, "fp8 in blocks": 8}


def integers(low, high, *shape, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def draw_scales(outputs, inputs, group, dtype, seed):
    return (normal(outputs, -(-inputs // group), seed=seed) / inputs**0.5).to(dtype)  # of both signs


def four_bits(outputs, inputs, seed=0, group=None, table=INT4, dtype=torch.float16, zeros=False, factors=False):
    scales = draw_scales(outputs, inputs, group or inputs, dtype, seed)
    return Weight4(
        codes=integers(0, 256, outputs, inputs // 2, seed=seed).byte(),
        scales=scales,
        group_size=group or inputs,
        inputs=inputs,
        table=table,
        zeros=integers(0, 16, *scales.shape, seed=seed + 1).byte() if zeros else None,
        output_scales=normal(outputs, seed=seed + 1) if factors else None,
    )


def eight_bits(outputs, inputs, seed=0, group=None, dtype=torch.int8):
    codes = integers(-128, 128, outputs, inputs, seed=seed).to(torch.int8)
    if dtype is FP8:
        codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)
    scales = draw_scales(outputs, inputs, group or inputs, torch.bfloat16, seed).float() / 16
    return Weight8(codes=codes, scales=scales, group_size=group or inputs, inputs=inputs)


def reordered(draw, outputs, inputs, seed=0, order_seed=0):
    """With more columns than inputs, as on a rank that holds parts of many groups."""
    order = integers(0, inputs, inputs + 48, seed=order_seed).int()
    return replace(draw(outputs, len(order), seed), inputs=inputs, order=order)


KINDS = {
    "int4": partial(four_bits, group=128),
    "int4 by channel": partial(four_bits, dtype=torch.float32),
    "int4 with zeros": partial(four_bits, group=32, zeros=True),
    "int4 in groups of 48": partial(four_bits, group=48, zeros=True),
    "mxfp4": partial(four_bits, group=32, table=E2M1, dtype=torch.bfloat16),
    "nvfp4": partial(four_bits, group=16, table=E2M1, dtype=torch.bfloat16, factors=True),
    "int8": eight_bits,
    "int8 in groups": partial(eight_bits, group=16),
    "fp8": partial(eight_bits, dtype=FP8),
    "fp8 in blocks": partial(eight_bits, group=128, dtype=FP8),
}
REORDERED = {f"{name}, reordered": partial(reordered, KINDS[name]) for name in ("int4 with zeros", "int8", "fp8")}
every_kind = pytest.mark.parametrize("draw", (KINDS | REORDERED).values(), ids=KINDS | REORDERED)


def product(backend, draw, outputs, inputs, gated):
    first, second, biases = draw(outputs, inputs, 1), draw(outputs, inputs, 2), normal(2, outputs)
    if gated:
        return partial(backend.gated_linear, matrix=backend.pack_gated(first, second, *biases))
    return partial(backend.linear, matrix=backend.pack(first, biases[0]))


def pack_experts(backend, name):
    """Five of six, of a kind in `KINDS` or `REORDERED`."""
    draw = KINDS[name.removesuffix(", reordered")]

    def read(number):
        first = partial(reordered, draw, order_seed=number) if name in REORDERED else draw
        weights = first(48, 330, 3 * number), first(48, 330, 3 * number + 1), draw(330, 48, 3 * number + 2)
        return ExpertWeights(*weights, *(normal(len(each), seed=number) for each in weights))

    return backend.pack_experts(ExpertsSpec(range(1, 6), 48, 330, has_bias=True, num_elsewhere=1), read)
