"""The recurrent kernels compile in the shapes of real models, and keep to registers."""

import pytest
import torch

from tailrace.engine.kernels.recurrent import GatedNormSpec
from tests.engine.kernels.recurrent_cases import LENGTHS, STORY, Conv, RecurrentSequences, Scan, gated_norm

pytest.importorskip("triton")

from tests.engine.kernels.cuda.compiler import assert_lean, backend_for, compiling

REAL = {  # with the size of the norm's groups
    "Qwen3.5": (Conv(4, 8192), Scan("delta", 32, 16, 128, 128), 128),
    "Nemotron": (Conv(4, 6144), Scan("mamba", 64, 8, 128, 64), 512),
}


@pytest.mark.parametrize(("model", "architecture"), [("Qwen3.5", 86), ("Qwen3.5", 90), ("Nemotron", 90)])
def test_a_recurrent_layer(model, architecture, tmp_path):
    (conv, scan, group_size), backend = REAL[model], backend_for(architecture)
    with compiling(architecture) as compiled:
        for operation in (conv, scan):
            sequences = RecurrentSequences(backend, operation, LENGTHS)
            for parts in STORY:
                sequences.step(*parts)
        gated_norm(backend, GatedNormSpec(torch.ones(4096), group_size, 1e-6, conv.channels, scan.kind == "mamba"))
    # No batch brings a new variant, which would be compiled while requests wait.
    assert [kernel.name for kernel in compiled] == ["_causal_conv", "_prepare_scan", "_scan", "_gated_norm"]
    assert_lean(compiled, tmp_path)
    scanning = list(compiled)[2].asm["ptx"]
    assert "cp.async" in scanning and "ld.global.v4" in scanning  # tokens are fetched ahead, and states by the vector


def test_a_gated_convolution_and_a_gate_without_its_norm(tmp_path):
    with compiling(86) as compiled:
        RecurrentSequences(backend_for(86), Conv(3, 2048, is_gated=True), LENGTHS).step(*STORY[0])
        gated_norm(backend_for(86), GatedNormSpec(None, 4096, 1e-6, 0, gates_first=True))
    assert [kernel.name for kernel in compiled] == ["_causal_conv", "_gated_norm"]
    assert_lean(compiled, tmp_path)
