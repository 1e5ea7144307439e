"""Launches that compile for a GPU and don't run, with no GPU or driver."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tailrace.engine.kernels.cuda.backend import CudaBackend
from tailrace.engine.kernels.cuda.gpu import HOPPER_SHARED_MEMORY, Gpu
from tailrace.engine.kernels.cuda.recurrent import CudaRecurrent

# By architecture: an RTX 3090, which has the least shared memory of all, and an H100.
GPUS = {86: Gpu(82, 99 * 1024, False), 90: Gpu(132, HOPPER_SHARED_MEMORY, True, True)}


def backend_for(architecture, dtype=torch.bfloat16, **options):
    backend = CudaBackend(torch.device("cpu"), dtype, **options)
    backend.gpu, backend.recurrent = GPUS[architecture], CudaRecurrent(GPUS[architecture])
    backend.lora.gpu = backend.gpu
    return backend


@contextmanager
def compiling(architecture):
    """The kernels gather in the result, by their hashes."""
    target, kernels, run = GPUTarget("cuda", architecture, 32), {}, triton.JITFunction.run
    # Triton keeps its kernels by device, so each target poses as a device of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: -target.arch, get_current_stream=lambda _: 0
    )

    def compile_only(function, *arguments, **options):
        if kernel := run(function, *arguments, **options | {"warmup": True}):
            kernels[kernel.hash] = kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", compile_only)
        yield kernels.values()


def assert_lean(kernels, folder):
    """Each keeps to its registers and its shared memory, and waits for its inputs exactly if it is launched early."""
    for kernel in kernels:
        (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], f"{kernel.name} spills: {usage}"
        assert kernel.metadata.shared <= GPUS[kernel.metadata.target.arch].shared_memory, kernel.name
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]), kernel.name
