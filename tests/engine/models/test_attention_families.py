"""The native families that differ from Llama in their attention."""

import json

import pytest
import torch

from tailrace.engine.kernels import select_backend
from tailrace.engine.kernels.cpu.tape import Tape
from tailrace.engine.models.decoder import Decoder
from tests.engine.models import rig
from tests.engine.models.rig import SEQUENCES, assert_close, load, paged_logits, reference_logits, save_tiny

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"sliding_window": 9, "layer_types": [SLIDING, FULL]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA3_ROPE = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}, SLIDING: {"rope_theta": 50.0}}
GEMMA4 = WINDOW | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
GEMMA4_BIG = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GEMMA4_E = GEMMA4 | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
GEMMA4_E |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 211}
EXPERTS = {"num_experts": 5, "moe_intermediate_size": 40}
GLM = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
LLAMA4 = {"intermediate_size_mlp": 72, "num_local_experts": 4, "no_rope_layers": [1, 0], "attention_chunk_size": 12}
LLAMA4 |= {"floor_scale": 7, "attn_scale": 0.5, "attention_bias": True}

CASES = {
    "gemma 3": ("gemma3_text", WINDOW | {"rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 24}),
    "gemma 4": ("gemma4_text", GEMMA4_BIG | {"attention_bias": True}),
    "gemma 4, experts": ("gemma4_text", GEMMA4_BIG | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "gemma 4 E": ("gemma4_text", GEMMA4_E),
    "gemma 4 unified": ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True}),
    "glm-4.5": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5}),
    "gpt-oss": ("gpt_oss", WINDOW | {"num_local_experts": 6, "swiglu_limit": 1.0, "rope_parameters": YARN}),
    "llama 4": ("llama4_text", LLAMA4),
    "llama 4, a dense layer": ("llama4_text", LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "minimax-m2": ("minimax_m2", {"num_local_experts": 5, "num_experts_per_tok": 2, "rotary_dim": 8}),
    "ministral 3": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    "phi-3": ("phi3", {"sliding_window": 9, "partial_rotary_factor": 0.75}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers_on_any_number_of_ranks(tmp_path, case):
    expected = reference_logits(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    assert isinstance(load(tmp_path), Decoder)
    for size in (1, 4):  # the middle ranks of four share a KV head with a neighbour, and one of them holds two
        assert_close(rig.sharded_logits(tmp_path, size), expected)


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernels_give_the_same_bits_however_the_tokens_are_batched(tmp_path, cpu, monkeypatch, case):
    expected = reference_logits(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    with monkeypatch.context() as patch:
        patch.delattr(Tape, "record_fallback")  # on one rank, every operation has a kernel
        assert (paged_logits(load(tmp_path, cpu)) - expected).abs().median() < 0.02 * expected.std()

    def both_ways(group):
        model = load(tmp_path, select_backend("cpu", num_threads=1), group)
        return paged_logits(model, chunk=64), torch.cat([paged_logits(model, [ids], chunk=3) for ids in SEQUENCES])

    assert all(torch.equal(*pair) for pair in rig.on_ranks(2, both_ways))


@pytest.mark.parametrize(
    ("case", "without", "older"),
    [
        (
            "gemma 3",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 900, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "hidden_act": "gelu_pytorch_tanh"},
        ),
        ("gemma 4", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("gemma 4 E", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("minimax-m2", ["rope_parameters"], {"rope_theta": 5000000}),
        ("llama 4", ["layer_types", "moe_layers"], {"no_rope_layers": [], "no_rope_layer_interval": 2}),
    ],
)
def test_the_keys_that_releases_use_mean_the_same(tmp_path, case, without, older):
    expected = reference_logits(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    rig.edit_config(tmp_path, without, **older)
    assert_close(paged_logits(load(tmp_path)), expected)


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma 3", {"hidden_activation": "relu"}, "'relu' is not supported"),
        ("gemma 3", {"rope_parameters": {"rope_theta": 5.0}}, "by layer type"),
        ("gemma 4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma 4", {"rope_parameters": {SLIDING: {"rope_theta": 5.0}}}, "nothing for the full_attention layers"),
        ("gemma 4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma 4", {"num_global_key_value_heads": 4}, "divide the query heads"),
        ("gemma 4", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma 4 E", {"per_layer_config": {"1": {"head_dim": 32}}}, "one shape of KV heads"),
        ("gemma 4 E", {"num_kv_shared_layers": 5}, "no cache to share"),
        ("gemma 4 E", {"vocab_size_per_layer_input": 100}, "below vocab_size"),
        ("glm-4.5", {"partial_rotary_factor": 0.2}, "cannot turn 3 elements"),
        ("llama 4", {"num_experts_per_tok": 2}, "num_experts_per_tok"),
        ("llama 4", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("llama 4", {"rope_parameters": YARN}, "'yarn' is not supported"),
        ("minimax-m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("phi-3", {"rope_scaling": {"type": "su", "short_factor": [1.0], "long_factor": [1.0]}}, "6 entries each"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, case, keys, cause):
    model_type, options = CASES[case]
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | options | keys | {"model_type": model_type}))
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, dummy=True)


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss"])
def test_float16_is_refused_where_real_weights_overflow_it(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | {"model_type": model_type}))
    with pytest.raises(ValueError, match="overflow float16"):
        load(tmp_path, select_backend("plain", dtype="float16", num_threads=1), dummy=True)


@pytest.mark.parametrize("case", ["gemma 4 E", "gpt-oss", "llama 4", "minimax-m2"])
@pytest.mark.parametrize("options", [{"name": "plain", "dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_family_runs_in_less_precision(tmp_path, case, options):
    expected = reference_logits(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    found = paged_logits(load(tmp_path, select_backend(num_threads=1, **options)))
    assert (found - expected).abs().median() < 0.1 * expected.std()
