"""Every kernel compiles for Ampere and Hopper, exactly as its launch asks, and keeps to registers. No GPU is needed."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests.engine.kernels.cases import Sequences, attention_spec, ints
from tests.engine.kernels.cuda.agreement import OnDevice

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from tailrace.engine.kernels.cuda.backend import CudaBackend  # noqa: E402

SHARED_MEMORY = 99 * 1024  # for one program, on the GPUs that have the least
BACKEND = CudaBackend(torch.device("cpu"), torch.bfloat16)
BACKEND.num_multiprocessors = 132


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Launches compile and don't run. Their kernels gather here."""
    target, kernels, run = GPUTarget("cuda", request.param, 32), {}, triton.JITFunction.run
    # Triton keeps its kernels by device, so each target poses as a device of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: -target.arch, get_current_stream=lambda _: 0
    )

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels.values()


def assert_lean(kernels, folder):
    for kernel in kernels:
        (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], f"{kernel.name} spills: {usage}"
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name


@pytest.mark.parametrize("head_dim", [64, 128])
def test_attention(compiled, head_dim, tmp_path):
    spec = attention_spec(tuple(head // 4 for head in range(32)), head_dim, head_dim, head_norm=head_dim > 64)
    for lengths in ([200], [16] * 16, [256, 3, 3]):
        sequences = Sequences(OnDevice(BACKEND), spec, lengths)
        for counts in ([length - 1 for length in lengths], [1] * len(lengths)):
            sequences.step(counts)
    # No batch brings a new variant, which would be compiled while requests wait.
    assert [kernel.name for kernel in compiled] == ["_rotate_and_cache", "_attend", "_merge", "_attend"]
    assert_lean(compiled, tmp_path)
    _, prefill, _, decode = compiled
    assert "cp.async" in prefill.asm["ptx"] and "cp.async" in decode.asm["ptx"]
    assert ("wgmma" in prefill.asm["ptx"]) == (prefill.metadata.target.arch == 90)


def test_the_other_kernels(compiled, tmp_path):
    x, gains = torch.zeros(2, 8192, dtype=torch.bfloat16), torch.zeros(8192, dtype=torch.bfloat16)
    matrix = BACKEND.pack(torch.zeros(32, 8192))
    BACKEND.linear(x[:1], BACKEND.pack(matrix.weight, torch.zeros(32))), BACKEND.logits(x[:1], matrix)
    BACKEND.gated_linear(x[:1], matrix), BACKEND.gated_linear(x, matrix)
    BACKEND.rms_norm(x, gains, 1e-5), BACKEND.add_rms_norm(x, x, gains, 1e-5)
    BACKEND.sample(torch.zeros(1, 128256), torch.ones(1), ints([1]), *torch.ones(3, 1))
    assert {kernel.name for kernel in compiled} == {"_multiply_row", "_gate", "_rms_norm", "_sample"}
    assert_lean(compiled, tmp_path)
