"""The recurrent kernels compile in the shapes of real models, and keep to registers."""

import pytest
import torch

from tailrace.engine.kernels.recurrent import GatedNormSpec
from tests.engine.kernels.cuda.test_compiled import BACKEND, assert_lean, compiled  # noqa: F401
from tests.engine.kernels.recurrent_cases import LENGTHS, STORY, Conv, RecurrentSequences, Scan, gated_norm

REAL = {  # with the size of the norm's groups
    "Qwen3.5": (Conv(4, 8192), Scan("delta", 32, 16, 128, 128), 128),
    "Nemotron": (Conv(4, 6144), Scan("mamba", 64, 8, 128, 64), 512),
}


@pytest.mark.parametrize("model", REAL)
def test_a_recurrent_layer(compiled, model, tmp_path):  # noqa: F811
    conv, scan, group_size = REAL[model]
    for operation in (conv, scan):
        sequences = RecurrentSequences(BACKEND, operation, LENGTHS)
        for parts in STORY:
            sequences.step(*parts)
    gated_norm(BACKEND, GatedNormSpec(torch.ones(4096), group_size, 1e-6, conv.channels, scan.kind == "mamba"))
    # No batch brings a new variant, which would be compiled while requests wait.
    assert [kernel.name for kernel in compiled] == ["_causal_conv", "_prepare_scan", "_scan", "_gated_norm"]
    assert_lean(compiled, tmp_path)
    scanning = list(compiled)[2].asm["ptx"]
    assert "cp.async" in scanning and "ld.global.v4" in scanning  # tokens are fetched ahead, and states by the vector


def test_a_gated_convolution(compiled, tmp_path):  # noqa: F811
    RecurrentSequences(BACKEND, Conv(3, 2048, is_gated=True), LENGTHS).step(*STORY[0])
    assert [kernel.name for kernel in compiled] == ["_causal_conv"]
    assert_lean(compiled, tmp_path)
