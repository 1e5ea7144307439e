"""FP8 weights times FP8 activations, for GPUs whose tensor cores have them. Each token gets scales of its own."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.cuda.e4m3 import as_bytes, narrowed
from tailrace.engine.kernels.cuda.weights import STEP
from tailrace.engine.kernels.quantized import QuantizedWeight


def takes_fp8_inputs(weight: QuantizedWeight) -> bool:
    is_whole_steps = weight.group_size % STEP == 0 or weight.group_size == weight.columns
    return weight.codes.dtype == FP8 and weight.order is None and is_whole_steps


def quantize_by_step(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes, and contiguous float32 `[rows, steps]` scales."""
    scales = x.new_empty(len(x), triton.cdiv(x.shape[1], STEP), dtype=torch.float32)
    return _quantize(x, scales, False), scales


def library_scales(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor | None:
    """Its scales as `torch._scaled_mm` takes them, by output or by square block. None if that can't multiply it."""
    (outputs, inputs), scales = weight.shape, weight.scales
    if not takes_fp8_inputs(weight) or outputs % 16 or inputs % 16:
        return None
    if weight.group_size == inputs:
        return scales.T if _library_works(False, scales.device, dtype) else None
    if weight.group_size != STEP or outputs % STEP or inputs % (4 * STEP):
        return None
    blocks = scales[::STEP].contiguous()
    is_square = torch.equal(blocks.repeat_interleave(STEP, dim=0), scales)
    return blocks.T if is_square and _library_works(True, scales.device, dtype) else None


def multiply_by_library(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`scales` are from `library_scales`. By block, cuBLAS needs rows in fours, and their scales by column."""
    by_row = len(scales) == 1
    shape = len(scales), len(x) if by_row else len(x) + -len(x) % 4
    x_scales = x.new_empty(shape, dtype=torch.float32).T
    rounded = _quantize(x, x_scales, by_row)
    return torch._scaled_mm(rounded, codes.T, x_scales, scales, out_dtype=x.dtype, use_fast_accum=by_row)[: len(x)]


@cache
def _library_works(by_block: bool, device: torch.device, dtype: torch.dtype) -> bool:
    """Which scalings and dtypes torch has depends on the GPU, on its own version and on CUDA's."""
    x, codes = torch.ones(4, 4 * STEP, dtype=dtype, device=device), torch.ones(2 * STEP, 4 * STEP, device=device)
    scales = (torch.ones(2, 4) if by_block else torch.ones(2 * STEP, 1)).to(device).T
    try:
        return bool((multiply_by_library(x, codes.to(FP8), scales) == 4 * STEP).all())
    except (RuntimeError, ValueError):
        return False


def _quantize(x: Tensor, scales: Tensor, by_row: bool) -> Tensor:
    """The codes have a row for each of `scales`, which it fills. Rows beyond `x` are zeros."""
    codes = x.new_empty(len(scales), x.shape[1], dtype=FP8)
    steps = triton.next_power_of_2(triton.cdiv(x.shape[1], STEP)) if by_row else 16
    _round_rows[(len(scales), triton.cdiv(x.shape[1], steps * STEP))](
        x.contiguous(),
        as_bytes(codes),
        scales,
        *x.shape,
        *scales.stride(),
        BY_ROW=by_row,
        STEPS=steps,
        STEP=STEP,
        num_warps=min(max(steps // 8, 4), 32),
    )
    return codes


@triton.jit(do_not_specialize=["rows", "row_stride", "step_stride"])
def _round_rows(
    x,
    codes,
    scales,
    rows,
    width,
    row_stride,
    step_stride,
    BY_ROW: tl.constexpr,
    STEPS: tl.constexpr,
    STEP: tl.constexpr,
):
    row, steps = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEPS + tl.arange(0, STEPS)
    columns = steps[:, None] * STEP + tl.arange(0, STEP)[None, :]
    given = tl.load(x + row * width + columns, (columns < width) & (row < rows), 0).to(tl.float32)
    sizes = tl.maximum(tl.max(tl.abs(given), 1), 1e-10) / 448
    if BY_ROW:
        scale = tl.max(sizes)
        tl.store(scales + row * row_stride, scale)
    else:
        scale = sizes[:, None]
        tl.store(scales + row * row_stride + steps * step_stride, sizes, steps * STEP < width)
    tl.store(codes + row * width + columns, narrowed(given / scale, codes), columns < width)
