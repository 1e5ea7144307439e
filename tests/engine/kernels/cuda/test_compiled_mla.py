"""The kernels of latent attention compile in the shapes of real models, and keep to registers."""

import pytest

from tests.engine.kernels.mla_cases import DEEPSEEK, LatentSequences, Shape

pytest.importorskip("triton")

from tests.engine.kernels.cuda.compiler import assert_lean, backend_for, compiling

REAL = {"DeepSeek-V3 on 8 ranks, Hopper": (DEEPSEEK, 90), "GLM-4.7-Flash, Ampere": (Shape(20, 192, 64, 256, 512), 86)}


@pytest.mark.parametrize("model", REAL)
def test_latent_attention(model, tmp_path):
    shape, architecture = REAL[model]
    with compiling(architecture) as kernels:
        for lengths in ([70], [16] * 16, [33, 3, 3]):
            sequences = LatentSequences(backend_for(architecture), shape, lengths)
            for counts in ([length - 1 for length in lengths], [1] * len(lengths)):
                sequences.step(counts)
    # No batch brings a new variant, which would be compiled while requests wait.
    assert [kernel.name for kernel in kernels] == ["_cache_latents", "_attend_latents", "merge", "_attend_latents"]
    assert_lean(kernels, tmp_path)
    _, prefill, _, decode = (kernel.asm["ptx"] for kernel in kernels)
    assert "cp.async" in prefill and "cp.async" in decode and ("wgmma" in prefill) == (architecture == 90)
