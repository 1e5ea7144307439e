"""The families with recurrent layers, against transformers."""

import json
import math
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engine.kernels import select_backend
from tailrace.engine.kernels.cpu.levels import choose_level
from tailrace.engine.layers.scan import ScanHeads
from tailrace.engine.models.registry import FAMILIES
from tests.engine.models import rig
from tests.engine.models.rig import SEQUENCES, assert_close, load, paged_logits, reference_logits

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DELTA_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 24}
NEMOTRON = {"layers_block_type": [LINEAR, "moe", FULL, "mlp"], "num_hidden_layers": 4, "chunk_size": 8}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 10, "ssm_state_size": 12, "n_groups": 2}
NEMOTRON |= {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 24, "routed_scaling_factor": 1.5}
GRANITE = {"layer_types": [LINEAR, FULL], "mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 8}
GRANITE |= {"shared_intermediate_size": 40, "embedding_multiplier": 3, "residual_multiplier": 0.22}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 1.5, "rms_norm_eps": 0.01, "intermediate_size": 24}
LFM2 = {"layer_types": ["conv", FULL]}

CASES = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5, biases": ("qwen3_5_text", DELTA | {"attention_bias": True, "linear_conv_kernel_dim": 2}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA_MOE),
    "qwen3-next": ("qwen3_next", DELTA_MOE),
    "qwen3-next, a dense layer": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "nemotron": ("nemotron_h", NEMOTRON | {"n_group": 4, "topk_group": 2, "n_groups": 4}),
    "nemotron, latent experts": ("nemotron_h", NEMOTRON | {"moe_latent_size": 28, "mlp_bias": True, "use_bias": True}),
    "nemotron, limits": ("nemotron_h", NEMOTRON | {"time_step_limit": [0.1, 0.5], "use_conv_bias": False}),
    "granite": ("granitemoehybrid", GRANITE | {"position_embedding_type": "nope", "tie_word_embeddings": True}),
    "granite, dense": ("granitemoehybrid", GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "granite, biases": ("granitemoehybrid", GRANITE | {"mamba_proj_bias": True, "attention_bias": True}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3}),
    "lfm2, biases": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    "lfm2 moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
}


def save(folder, case):
    """Returns the reference's logits. Its states fade slowly, or a wrong one would hardly show."""
    model_type, options = CASES[case]
    model = rig.save_tiny(folder, model_type, **options)
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias", "e_score_correction_bias", "expert_bias")):
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(len(name)))
            tensor.copy_(noise / 2 - 1.5 if name.endswith(("A_log", "dt_bias")) else noise / 4)
        elif name.endswith(("conv1d.weight", "conv.weight")):
            tensor.mul_(4)
    model.save_pretrained(folder)
    return reference_logits(model)


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers_on_any_number_of_ranks(tmp_path, case):
    expected = save(tmp_path, case)
    for size in (1, 2, 3):
        assert_close(rig.sharded_logits(tmp_path, size), expected)


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3-next", "nemotron, latent experts", "granite", "lfm2 moe"])
@pytest.mark.parametrize("size", [1, 3])
def test_the_cpu_kernels_give_the_same_bits_however_the_tokens_are_batched(tmp_path, case, size):
    expected = save(tmp_path, case)

    def logits(group):
        model = load(tmp_path, select_backend("cpu", num_threads=1), group)
        alone = torch.cat([paged_logits(model, [ids], chunk=1) for ids in SEQUENCES])
        return alone, paged_logits(model, chunk=5), paged_logits(model, SEQUENCES * 2, chunk=64)[: len(alone)]

    alone, chunked, untaped = (torch.cat(parts, dim=1) for parts in zip(*rig.on_ranks(size, logits), strict=True))
    assert torch.equal(chunked, alone) and torch.equal(untaped, alone)
    # Attention's cache is bfloat16, and at one level so are the inputs of every product.
    assert (alone - expected).abs().median() < (0.02 if choose_level() == "avx512_bf16" else 0.01)


@settings(derandomize=True, deadline=None)
@given(num_key_heads=st.integers(1, 9), heads_per_key=st.integers(1, 9), size=st.integers(1, 20))
def test_every_head_is_on_one_rank_with_its_key_head(num_key_heads, heads_per_key, size):
    heads = ScanHeads(num_key_heads * heads_per_key, num_key_heads, 4, 4, 4)
    if size > heads.num_heads:
        with pytest.raises(ValueError, match="lower --tensor-parallel-size"):
            heads.split(size)
        return
    shards = heads.split(size)
    assert len(shards) == size and [head for each in shards for head in each.heads] == list(range(heads.num_heads))
    for shard in shards:
        sharing = len(shard.heads) // len(shard.key_heads)
        assert [key for key in shard.key_heads for _ in range(sharing)] == [h // heads_per_key for h in shard.heads]


def parsed(model_type, **keys):
    return FAMILIES[model_type].code.Config.parse(keys)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 7}),
        ("qwen3_next", {"num_hidden_layers": 7, "full_attention_interval": 3}),
        ("nemotron_h", {}),
        ("nemotron_h", {"hybrid_override_pattern": "M-M*E", "num_hidden_layers": 52}),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention"]}),
        ("granitemoehybrid", {"num_hidden_layers": 2}),
        ("granitemoehybrid", {"num_hidden_layers": 2, "layer_types": ["attention", "mamba"]}),
        ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1]}),
    ],
)
def test_every_way_to_list_the_layers_means_what_it_means_to_transformers(model_type, keys):
    assert parsed(model_type, **keys).layer_kinds == transformers.AutoConfig.for_model(model_type, **keys).layer_types


def test_older_keys_win_as_in_transformers():
    older = {
        "mamba_n_groups": 2,
        "n_groups": 4,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_dt_limit": [0.1, 2.0],
    }
    ours, theirs = parsed("nemotron_h", **older), transformers.AutoConfig.for_model("nemotron_h", **older)
    assert (ours.n_groups, ours.conv_kernel, ours.use_conv_bias) == (theirs.n_groups, theirs.conv_kernel, False)
    assert list(ours.step_limits) == list(theirs.time_step_limit)
    older = {"tie_embedding": False, "block_ff_dim": 300, "intermediate_size": 200}
    ours, theirs = parsed("lfm2", **older), transformers.AutoConfig.for_model("lfm2", **older)
    assert (ours.tie_word_embeddings, ours.intermediate_size) == (theirs.tie_word_embeddings, theirs.intermediate_size)


@pytest.mark.parametrize("most", [math.inf, {"__float__": "Infinity"}])
def test_an_infinite_time_step_may_be_written_either_way(most):
    assert parsed("granitemoehybrid", time_step_limit=[0, most]).step_limits == (0, math.inf)


@pytest.mark.parametrize(
    ("case", "keys", "message"),
    [
        ("qwen3.5", {"layer_types": [LINEAR]}, "does not have num_hidden_layers entries"),
        ("qwen3.5", {"layer_types": [LINEAR, "sliding_attention"]}, "type sliding_attention are not supported"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "6 recurrent heads do not divide among 4"),
        ("nemotron", {"layers_block_type": None, "hybrid_override_pattern": "MG"}, "type G are not supported"),
        ("nemotron", {"layers_block_type": 4}, "layer_types"),
        ("nemotron", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granite", {"mamba_d_head": 5}, "mamba_d_head"),
        ("granite", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, case, keys, message):
    model_type, options = CASES[case]
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | options | keys | {"model_type": model_type}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, dummy=True)


@pytest.mark.parametrize(
    ("case", "old", "new"), [("qwen3.5", "model.language_model.", "model."), ("nemotron", "backbone.", "model.")]
)
def test_a_decoder_is_found_under_either_of_its_names(tmp_path, case, old, new):
    expected = save(tmp_path, case)
    for before, after in ((old, new), (new, old)):
        rig.edit_tensors(tmp_path, partial(renamed, before=before, after=after))
        assert_close(paged_logits(load(tmp_path)), expected)


def renamed(tensors, before, after):
    return {name.replace(before, after): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("case", ["qwen3.5 moe", "nemotron, latent experts", "granite"])
def test_ranks_may_hold_whole_experts(tmp_path, case):
    expected = save(tmp_path, case)
    assert_close(rig.sharded_logits(tmp_path, 3, expert_parallel=True), expected)
