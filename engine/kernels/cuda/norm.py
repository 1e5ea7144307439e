"""RMS norm, fused with the residual sum before it. A program holds one whole row."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    assert residual is None or residual.is_contiguous()
    x, width = x.contiguous(), x.shape[1]
    output, padded = torch.empty_like(x), triton.next_power_of_2(width)
    _rms_norm[(len(x),)](
        x, residual, weight, output, float(eps), width, padded, num_warps=min(max(padded // 512, 1), 16)
    )
    return output


@triton.jit
def _rms_norm(x, residual, weight, output, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, inside, 0).to(tl.float32)
    row = tl.load(x + offsets, inside, 0).to(tl.float32)
    if residual is not None:
        total = (row + tl.load(residual + offsets, inside, 0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.debug_barrier()  # in a narrow row several threads load one element, and none may see the new value
        tl.store(residual + offsets, total, inside)
        row = total.to(tl.float32)
    tl.store(output + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains, inside)
