"""`Activation` in Triton: for the end of a product of ours, and as a launch of its own after any other."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs


def activate(
    product: Tensor, activation: Activation | None, is_gated: bool, gpu: Gpu, dtype: torch.dtype | None = None
) -> Tensor:
    """In a gated product, each row's first half is the gate of its second. `[rows, parts, width]` is added up first."""
    output = product.new_empty(len(product), product.shape[-1] // (1 + is_gated), dtype=dtype)
    parts = product.shape[1] if product.ndim == 3 else 1
    _activate[(len(product), triton.cdiv(output.shape[1], 1024))](
        product, output, output.shape[1], activation, is_gated, parts, TILE=1024, launch_pdl=gpu.has_dependent_launch
    )
    return output


@triton.jit
def _activate(
    product, output, width, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr
):
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    stride = (1 + IS_GATED) * width
    given = product + row * PARTS * stride + columns
    result = _add_parts(given, stride, inside, PARTS)
    if IS_GATED:
        result = gated(result, _add_parts(given + width, stride, inside, PARTS), ACTIVATION)
    elif ACTIVATION is not None:
        result = activated(result, ACTIVATION)
    tl.store(output + row * width + columns, result, inside)


@triton.jit
def _add_parts(pointers, stride, inside, PARTS: tl.constexpr):
    total = tl.load(pointers, inside, 0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, inside, 0).to(tl.float32)
    return total


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION.function == "gelu":
        result = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif ACTIVATION.function == "gelu_tanh":
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 1 + tanh(y) is 2 sigmoid(2 y)
    elif ACTIVATION.function == "relu2":
        result = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION.function == "silu", "this activation has no kernel")
        result = x * tl.sigmoid(x * ACTIVATION.alpha)
    return result


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION.limit < float("inf"):
        gate = tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.minimum(tl.maximum(up, -ACTIVATION.limit, tl.PropagateNan.ALL), ACTIVATION.limit, tl.PropagateNan.ALL)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return activated(gate, ACTIVATION) * up
