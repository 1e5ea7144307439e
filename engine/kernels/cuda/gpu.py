"""What the kernels need to know of the GPU, and the dependent launch that the newer ones offer.

With dependent launch a kernel starts while the one before it ends, and waits before it touches that one's results.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

HOPPER_SHARED_MEMORY = 227 * 1024
IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@dataclass(frozen=True, slots=True)
class Gpu:
    """The limits by which tiles and grids are chosen."""

    num_multiprocessors: int
    shared_memory: int  # bytes for one program
    has_dependent_launch: bool  # Hopper and later
    has_fp8: bool = False  # in its tensor cores: Ada and later

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        """The interpreter gets Hopper's tiles, and so few multiprocessors that it seldom splits work."""
        if device.type != "cuda":
            return cls(4, HOPPER_SHARED_MEMORY, False)
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
        features = cuda_capability_geq(9), cuda_capability_geq(8, 9)
        return cls(limits["multiprocessor_count"], limits["max_shared_mem"], *features)


@triton.jit
def await_inputs():
    """Every program of a kernel with `launch_pdl` must pass this before it touches anything but weights."""
    if IS_COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()
