import pytest

from tests.engine.kernels.lora_cases import adapted

pytest.importorskip("triton")

from tests.engine.kernels.cuda.compiler import assert_lean, backend_for, compiling


@pytest.mark.parametrize("architecture", [86, 90])
def test_no_batch_brings_a_new_variant(architecture, tmp_path):
    with compiling(architecture) as compiled:
        for count in (1, 16, 23):
            adapted(backend_for(architecture), 4096, slice(count))
    assert [kernel.name for kernel in compiled] == ["_shrink", "_expand"]
    assert_lean(compiled, tmp_path)
