"""Norms: of a row, fused with the residual sum before it, and of a vector that is split among ranks.

A program holds one whole row, so a row's bits depend on nothing else.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import SplitNorm
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, gpu: Gpu) -> Tensor:
    assert residual is None or residual.is_contiguous()
    x, width = x.contiguous(), x.shape[1]
    output = torch.empty_like(x)
    _rms_norm[(len(x),)](x, residual, weight, output, float(eps), **_options(width, gpu))
    return output


def layer_norm(x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float, gpu: Gpu) -> Tensor:
    assert x.is_contiguous() and (update is None or update.is_contiguous())
    _layer_norm[(len(x),)](x, update, weight, bias, float(eps), **_options(x.shape[1], gpu))
    return x


def sum_squares(x: Tensor, norms: tuple[SplitNorm, ...], gpu: Gpu) -> Tensor:
    sums = x.new_empty(len(x), len(norms), dtype=torch.float32)
    for index, norm in enumerate(norms):
        counted = norm.counted
        _sum_squares[(len(x),)](x, sums, x.shape[1], counted.start, index, len(norms), **_options(len(counted), gpu))
    return sums


def split_rms_norm(x: Tensor, sums: Tensor, norms: tuple[SplitNorm, ...], gpu: Gpu) -> Tensor:
    for index, norm in enumerate(norms):
        where, options = (x.shape[1], norm.start, index, len(norms)), _options(len(norm.weight), gpu)
        _split_rms_norm[(len(x),)](x, sums, norm.weight, norm.size, float(norm.eps), *where, **options)
    return x


def _options(width: int, gpu: Gpu) -> dict[str, int]:
    padded = triton.next_power_of_2(max(width, 1))
    warps = min(max(padded // 512, 1), 16)
    return {"WIDTH": width, "PADDED": padded, "num_warps": warps, "launch_pdl": gpu.has_dependent_launch}


@triton.jit
def _rms_norm(x, residual, weight, output, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, inside, 0).to(tl.float32)
    await_inputs()
    row = tl.load(x + offsets, inside, 0).to(tl.float32)
    if residual is not None:
        total = (row + tl.load(residual + offsets, inside, 0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.debug_barrier()  # in a narrow row several threads load one element, and none may see the new value
        tl.store(residual + offsets, total, inside)
        row = total.to(tl.float32)
    tl.store(output + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains, inside)


@triton.jit
def _layer_norm(x, update, weight, bias, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains, shifts = tl.load(weight + columns, inside, 0), tl.load(bias + columns, inside, 0)
    await_inputs()
    row = tl.load(x + offsets, inside, 0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, inside, 0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.debug_barrier()  # as in `_rms_norm`
    tl.store(x + offsets, normed * gains + shifts, inside)


@triton.jit
def _sum_squares(x, sums, stride, start, index, num_norms, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    await_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(x + token * stride + start + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(sums + token * num_norms + index, tl.sum(row * row))


@triton.jit(do_not_specialize=["sums"])
def _split_rms_norm(
    x, sums, weight, size, eps, stride, start, index, num_norms, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    await_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own, inside = x + token * stride + start + columns, columns < WIDTH
    shrink = tl.rsqrt(tl.load(sums + token * num_norms + index) / size + eps)
    row = tl.load(own, inside, 0).to(tl.float32) * shrink * tl.load(weight + columns, inside, 0)
    tl.debug_barrier()  # as in `_rms_norm`
    tl.store(own, row, inside)
