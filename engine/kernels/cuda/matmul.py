"""What cuBLAS leaves to us: the gate after a product, and the product of a single row, which only streams weights."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.plain import PlainMatrix


def gate(both: Tensor) -> Tensor:
    """`silu` of each row's first half, times its second half."""
    output = both.new_empty(len(both), both.shape[1] // 2)
    _gate[(len(both), triton.cdiv(output.shape[1], 1024))](both, output, output.shape[1], TILE=1024)
    return output


def multiply_row(x: Tensor, matrix: PlainMatrix, dtype: torch.dtype, is_gated: bool = False) -> Tensor:
    height, width = matrix.weight.shape
    assert x.shape == (1, width)
    half = triton.cdiv(height, 2)
    output = x.new_empty((1, half if is_gated else height), dtype=dtype)
    # With four warps, each thread has four 16-byte loads of weights in flight.
    _multiply_row[(half,)](x.contiguous(), matrix.weight, matrix.bias, output, height, width, is_gated, TILE=2048)
    return output


@triton.jit
def _gate(both, output, width, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    gates = tl.load(both + 2 * row * width + columns, inside, 0).to(tl.float32)
    ups = tl.load(both + (2 * row + 1) * width + columns, inside, 0).to(tl.float32)
    tl.store(output + row * width + columns, gates * tl.sigmoid(gates) * ups, inside)


@triton.jit(do_not_specialize=["height"])
def _multiply_row(x, weight, bias, output, height, width, IS_GATED: tl.constexpr, TILE: tl.constexpr):
    """A program takes one row from each half of the weight, so a gate meets its partner without a second launch."""
    upper = tl.program_id(0).to(tl.int64)
    lower = tl.minimum(upper + tl.num_programs(0), height - 1)  # with an odd height, the last row is done twice
    upper_sums = tl.zeros([TILE], tl.float32)
    lower_sums = tl.zeros([TILE], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        inside = columns < width
        inputs = tl.load(x + columns, inside, 0).to(tl.float32)
        upper_sums += inputs * tl.load(weight + upper * width + columns, inside, 0).to(tl.float32)
        lower_sums += inputs * tl.load(weight + lower * width + columns, inside, 0).to(tl.float32)
    first = tl.sum(upper_sums)
    second = tl.sum(lower_sums)
    if bias is not None:
        first += tl.load(bias + upper).to(tl.float32)
        second += tl.load(bias + lower).to(tl.float32)
    if IS_GATED:
        tl.store(output + upper, first * tl.sigmoid(first) * second)
    else:
        tl.store(output + upper, first)
        tl.store(output + lower, second)
