"""The product of a single row, which only streams weights."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.cuda.activation import activated, gated
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs
from tailrace.engine.kernels.plain import PlainMatrix


def multiply_row(
    x: Tensor, matrix: PlainMatrix, dtype: torch.dtype, activation: Activation | None, is_gated: bool, gpu: Gpu
) -> Tensor:
    height, width = matrix.weight.shape
    assert x.shape == (1, width)
    half = triton.cdiv(height, 2)
    output = x.new_empty((1, half if is_gated else height), dtype=dtype)
    _multiply_row[(half,)](
        x.contiguous(),
        matrix.weight,
        matrix.bias,
        output,
        height,
        width,
        activation,
        is_gated,
        TILE=2048,  # with four warps, each thread has four 16-byte loads of weights in flight
        launch_pdl=gpu.has_dependent_launch,
    )
    return output


@triton.jit(do_not_specialize=["height"])
def _multiply_row(
    x, weight, bias, output, height, width, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, TILE: tl.constexpr
):
    """A program takes one row from each half of the weight, so a gate meets its partner without a second launch."""
    upper = tl.program_id(0).to(tl.int64)
    lower = tl.minimum(upper + tl.num_programs(0), height - 1)  # with an odd height, the last row is done twice
    # The first weights are on their way while the kernel before this one ends.
    head = tl.arange(0, TILE)
    upper_head = tl.load(weight + upper * width + head, head < width, 0)
    lower_head = tl.load(weight + lower * width + head, head < width, 0)
    await_inputs()
    head_inputs = tl.load(x + head, head < width, 0).to(tl.float32)
    upper_sums = head_inputs * upper_head.to(tl.float32)
    lower_sums = head_inputs * lower_head.to(tl.float32)
    for start in range(TILE, width, TILE):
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
        tl.store(output + upper, gated(first, second, ACTIVATION))
    else:
        if ACTIVATION is not None:
            first, second = activated(first, ACTIVATION), activated(second, ACTIVATION)
        tl.store(output + upper, first)
        tl.store(output + lower, second)
