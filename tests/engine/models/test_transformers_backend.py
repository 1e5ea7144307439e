import json

import pytest
import torch
import transformers

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.levels import runnable_levels
from tailrace.engine.models.transformers_backend.model import TransformersModel
from tests.engine.models import rig
from tests.engine.models.rig import assert_close, load, paged_logits, reference_logits, save_tiny

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CASES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "gemma": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "mimo_v2_flash": {"sliding_window": 9, "head_dim": 24, "v_head_dim": 16, "num_key_value_heads": 1} | EXPERTS,
    "phi": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    "cohere": {"logit_scale": 0.5},
}


@pytest.mark.parametrize("model_type", CASES)
def test_a_family_gives_the_logits_of_transformers_in_a_paged_batch(tmp_path, cpu, model_type):
    expected = reference_logits(save_tiny(tmp_path, model_type, **CASES[model_type]))
    assert_close(paged_logits(load(tmp_path)), expected)
    assert (paged_logits(load(tmp_path, cpu)) - expected).abs().mean() < 0.02 * expected.std()


def test_gpt2_gives_the_same_bits_however_the_tokens_are_batched(tmp_path, cpu):
    save_tiny(tmp_path, "gpt2")
    model = load(tmp_path, cpu)
    alone = torch.cat([paged_logits(model, [ids], chunk=1) for ids in rig.SEQUENCES])
    assert torch.equal(paged_logits(model), alone)


def test_the_self_check_sees_no_rounding_of_the_cpu_kernels(tmp_path, monkeypatch):
    """Their bfloat16 cache alone gives errors of 0.003, and far more whenever it tips a token to another expert."""
    save_tiny(tmp_path, "hy_v3", num_experts=8, num_experts_per_tok=4, moe_intermediate_size=32)
    errors, measure = [], TransformersModel._paged_error
    monkeypatch.setattr(TransformersModel, "_paged_error", lambda *given: errors.append(measure(*given)) or errors[-1])
    for level in runnable_levels():
        load(tmp_path, CpuBackend(level, 1))
        assert min(errors) < 3e-4
        errors.clear()


def test_it_runs_in_bfloat16(tmp_path):
    expected = reference_logits(save_tiny(tmp_path, "gemma"))
    model = load(tmp_path, rig.PlainBackend(torch.device("cpu"), torch.bfloat16))
    assert (paged_logits(model) - expected).abs().mean() < 0.05 * expected.std()


def test_real_gpt2_on_the_cpu_kernels_agrees_with_transformers(cpu):
    folder = rig.hub_folder("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sequences = [tokenizer.encode(text) for text in ("One, two, three, four, five, six, seven, eight,", "In Paris the")]
    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), sequences).log_softmax(-1)
    ours = paged_logits(load(folder, cpu), sequences, chunk=5).log_softmax(-1)
    regret = expected.amax(-1) - expected.gather(1, ours.argmax(-1, keepdim=True))[:, 0]
    assert regret.max() < 0.05
    assert (ours.amax(-1) - expected.amax(-1)).abs().mean() < 0.01


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("bloom", {}, "attention interface"),
        ("mamba", {}, "linear_attention|recurrent state"),
        ("bert", {}, "not causal"),
        ("gemma", {"is_causal": False}, "not causal"),
        ("gpt2", {"max_position_embeddings": 32}, "positions for 32 tokens"),
        ("gemma", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}, "longrope .* beyond 32"),
        # Its decoder numbers the positions itself, which no option of attention reveals.
        ("mbart", {"decoder_layers": 2, "decoder_attention_heads": 6, "decoder_ffn_dim": 64}, "its logits differ"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(tmp_path, model_type, options, cause):
    save_tiny(tmp_path, model_type, **options)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_a_missing_or_misshapen_tensor_is_not_replaced_with_a_random_one(tmp_path):
    save_tiny(tmp_path, "phi")
    rig.edit_config(tmp_path, intermediate_size=64)
    with pytest.raises(ValueError, match=r"mlp\.fc1\.bias has a shape"):
        load(tmp_path)
    rig.edit_config(tmp_path, intermediate_size=136, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"no tensor model\.layers\.2"):
        load(tmp_path)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{UP}.weight_scale", torch.ones(1), f"does not use: {UP}.weight_scale"),
        (f"{UP}.bias", torch.ones(136), f"does not use: {UP}.bias"),
        (f"{UP}.weight", torch.ones(136, 96, dtype=torch.int8), "torch.int8: only linear layers may be quantized"),
    ],
)
def test_a_tensor_that_would_be_skipped_or_misread_is_refused(tmp_path, name, tensor, cause):
    save_tiny(tmp_path, "gemma")
    rig.edit_tensors(tmp_path, lambda tensors: tensors | {name: tensor})
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_several_ranks_are_refused(tmp_path):
    save_tiny(tmp_path, "gpt2")
    with pytest.raises(ValueError, match="GPT2LMHeadModel is not supported on several ranks"):
        rig.sharded_logits(tmp_path, 2)


def test_dummy_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | {"model_type": "gemma"}))
    model = load(tmp_path, dummy=True)
    assert_close(paged_logits(model, chunk=3), paged_logits(model, chunk=64))


OWN_CODE = """
from pathlib import Path
from transformers import GemmaConfig, GemmaForCausalLM

Path({mark!r}).touch()

class OwnConfig(GemmaConfig):
    model_type = "own"

class OwnForCausalLM(GemmaForCausalLM):
    config_class = OwnConfig
"""


def test_code_in_the_folder_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    expected, mark = reference_logits(save_tiny(tmp_path, "gemma")), tmp_path / "ran"
    (tmp_path / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    rig.edit_config(tmp_path, model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load(tmp_path)
    assert not mark.exists()
    assert_close(paged_logits(load(tmp_path, trust_remote_code=True)), expected)
    assert mark.exists()
