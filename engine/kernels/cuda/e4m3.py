"""FP8 in Triton. Kernels are handed its bytes, since Triton refuses the type itself on GPUs before Ada."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor, uint8
from triton.language.target_info import cuda_capability_geq

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.cuda.gpu import IS_COMPILED


def as_bytes(tensor: Tensor) -> Tensor:
    """Any other dtype stays as it is."""
    return tensor.view(uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def narrowed(values, pointers):
    """Float32 as `pointers` take it. FP8 is rounded to nearest, ties to even, and stops at 448."""
    if pointers.dtype.element_ty != tl.uint8:
        result = values
    elif IS_COMPILED and cuda_capability_geq(8, 9):
        result = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # floats of that size are 2^-9 apart, as these are
        sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
        result = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return result


@triton.jit
def widened(stored, DTYPE: tl.constexpr):
    """Exactly, from FP8's bytes, from int8, or from `DTYPE` itself."""
    if stored.dtype != tl.uint8:
        result = stored.to(DTYPE)
    elif IS_COMPILED and cuda_capability_geq(8, 9):
        result = stored.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        # With its sign and its other bits moved to where float16 has them, a code is 256 times too small.
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001
        bits = tl.where(stored & 0x7F == 0x7F, 0x7E00, bits).to(tl.int16)  # NaN, which would otherwise be 480
        result = (bits.to(tl.float16, bitcast=True) * 256).to(DTYPE)
    return result


@triton.jit
def as_operand(stored):
    """FP8's bytes for `tl.dot`. The interpreter has no product in FP8."""
    return stored.to(tl.float8e4nv, bitcast=True) if IS_COMPILED else widened(stored, tl.float16)
