"""Every family reads quantized matrices, however it fuses, reorders or shares them among ranks."""

import re

import pytest
import torch

from tailrace.engine.kernels import select_backend
from tailrace.engine.kernels.caches import FP8
from tests.engine.kernels.cases import FP8_TWIN, relative_error
from tests.engine.models import rig
from tests.engine.quantization.rig import NOT_LINEAR, fp8_block, fp8_channel, gptq_desc_act, mxfp4, quantize
from tests.gpu.families import CASES

TEXT_CASES = [case for case in CASES if "-vl" not in case]
WIDE = {"intermediate_size": 128, "moe_intermediate_size": 64}
WIDE |= {"head_dim": 16, "v_head_dim": 16, "linear_value_head_dim": 16}


def save(tmp_path, case, **changes):
    model_type, options = CASES[case]
    rig.save_tiny(tmp_path / "model", model_type, **options | changes)
    return tmp_path / "model"


def assert_same_logits(folder, exact, sizes, **options):
    expected = rig.sharded_logits(exact, 1)
    for size in sizes:
        rig.assert_close(rig.sharded_logits(folder, size, **options), expected)
    return expected


@pytest.mark.parametrize("case", TEXT_CASES)
def test_a_native_family_in_fp8(tmp_path, case):
    folder = save(tmp_path, case)
    assert_same_logits(folder, quantize(folder, fp8_channel), (1, 2))


@pytest.mark.parametrize("write", [fp8_block, gptq_desc_act])
@pytest.mark.parametrize("case", ["llama, biases", "qwen3 moe", "qwen3.5", "deepseek"])
def test_groups_on_several_ranks_and_the_same_bits_in_any_chunks(tmp_path, cpu, case, write):
    folder = save(tmp_path, case, **WIDE)
    expected = assert_same_logits(folder, quantize(folder, write), (1, 2))
    model = rig.load(folder, cpu)
    found = rig.paged_logits(model)
    # The median, since rounding may change a token's experts, or the sign of a recurrent head's first output.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05
    assert torch.equal(rig.paged_logits(model, chunk=1), found)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_gpt_oss_as_it_is_released(tmp_path, expert_parallel):
    case = next(case for case, (model_type, _) in CASES.items() if model_type == "gpt_oss")
    folder = save(tmp_path, case, intermediate_size=96)
    assert_same_logits(folder, quantize(folder, mxfp4), (1, 2), expert_parallel=expert_parallel)


def test_neighbours_of_a_fused_matrix_may_be_left_unquantized(tmp_path):
    folder, spared = save(tmp_path, "qwen2"), re.compile(rf"{NOT_LINEAR.pattern}|k_proj|up_proj")
    assert_same_logits(folder, quantize(folder, fp8_channel, spared), (1, 2))


def test_a_quantized_head(tmp_path):
    folder = save(tmp_path, "qwen3", intermediate_size=128)
    assert_same_logits(folder, quantize(folder, gptq_desc_act, re.compile("embed")), (1, 2))


def test_the_transformers_back_end_reads_them_too(tmp_path):
    rig.save_tiny(folder := tmp_path / "model", "granite")
    exact, scale = quantize(folder, gptq_desc_act), {"model.layers.0.self_attn.k_scale": torch.tensor(0.1)}
    rig.edit_tensors(folder, lambda tensors: tensors | scale)
    assert_same_logits(folder, exact, (1,))
    with pytest.raises(ValueError, match="k_scale"):
        rig.load(folder, FP8_TWIN)


def test_ranks_that_would_cut_through_a_group_are_refused(tmp_path):
    quantize(folder := save(tmp_path, "qwen3", head_dim=8), fp8_block)
    with pytest.raises(ValueError, match=r"cut through a group of 16 inputs of .*o_proj.*--tensor-parallel-size"):
        rig.sharded_logits(folder, 2)
    quantize(folder := save(tmp_path / "experts", "qwen3 moe", moe_intermediate_size=32), fp8_block)
    with pytest.raises(ValueError, match="--enable-expert-parallel"):
        rig.sharded_logits(folder, 3)
    assert rig.sharded_logits(folder, 3, expert_parallel=True).isfinite().all()


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
@pytest.mark.parametrize("case", ["qwen3 moe", "deepseek", "granite"])
def test_quantizing_while_loading_with_an_fp8_cache_keeps_the_same_bits(tmp_path, case, quantization):
    folder = save(tmp_path, case)
    model = rig.load(folder, select_backend("cpu", quantization=quantization, num_threads=1, kv_cache_dtype="fp8"))
    found = rig.paged_logits(model)
    assert relative_error(found.flatten(), rig.sharded_logits(folder, 1).flatten()) < 0.5
    assert torch.equal(rig.paged_logits(model, chunk=1), found)


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_an_fp8_cache_takes_the_scales_of_the_checkpoint(tmp_path, names):
    """These values are far too large for FP8, and the projection after them makes up for that."""
    folder, large = save(tmp_path, "mistral"), 2.0**14

    def enlarge(tensors):
        for name, tensor in tensors.items():
            tensor *= large if "v_proj" in name else 1 / large if "o_proj" in name else 1
        return tensors

    expected = rig.sharded_logits(folder, 1)
    rig.edit_tensors(folder, enlarge)
    assert relative_error(rig.sharded_logits(folder, 1, FP8_TWIN).flatten(), expected.flatten()) > 0.3
    scales = torch.tensor([0.01, 0.02]), torch.tensor(large / 100)  # by head, and for all heads
    given = {
        f"model.layers.{layer}.self_attn.{name}": scale.clone()
        for layer in range(2)
        for name, scale in zip(names, scales, strict=True)
    }
    rig.edit_tensors(folder, lambda tensors: tensors | given)
    rig.assert_close(rig.sharded_logits(folder, 1), expected)
    for size in (1, 2):
        assert relative_error(rig.sharded_logits(folder, size, FP8_TWIN).flatten(), expected.flatten()) < 0.06
    assert rig.load(folder, FP8_TWIN).new_caches(1, 1)[0].keys.dtype == FP8
