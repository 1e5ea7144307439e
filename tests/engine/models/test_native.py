import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engine.kernels import select_backend
from tailrace.engine.layers.sharding import split, split_heads
from tailrace.ipc.cache_spec import Full, Window
from tests.engine.models import rig
from tests.engine.models.rig import SEQUENCES, assert_close, load, paged_logits, reference_logits, save_tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}


def rope(parameters, **more):
    return {"rope_parameters": {"rope_theta": 500.0, **parameters, **more}}


CASES = {
    "llama": ("llama", {}),
    "llama, tied, no grouping": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama, linear": ("llama", rope({"rope_type": "linear", "factor": 2.0})),
    "llama, dynamic": ("llama", rope({"rope_type": "dynamic", "factor": 2.0})),
    "llama 3": ("llama", rope(LLAMA3, original_max_position_embeddings=32)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 7}),
    "qwen2, window": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen3, yarn": ("qwen3", rope(YARN, original_max_position_embeddings=16)),
    "qwen3, tuned yarn": ("qwen3", rope(YARN, beta_fast=4, truncate=False, mscale=1.0, mscale_all_dim=0.5)),
    "qwen3, outer length": ("qwen3", rope(YARN) | {"original_max_position_embeddings": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe, a dense layer": ("qwen3_moe", EXPERTS | QWEN_WINDOW | {"mlp_only_layers": [0]}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers_on_any_number_of_ranks(tmp_path, case):
    model_type, options = CASES[case]
    expected = reference_logits(save_tiny(tmp_path, model_type, **options))
    for size in (1, 3):
        assert_close(rig.sharded_logits(tmp_path, size), expected)


@pytest.mark.parametrize("size", [2, 4, 9])
def test_heads_need_not_divide_evenly(tmp_path, size):
    reference = save_tiny(tmp_path, "llama", hidden_size=72, num_attention_heads=9, num_key_value_heads=3)
    assert_close(rig.sharded_logits(tmp_path, size), reference_logits(reference))
    models = rig.on_ranks(size, lambda group: load(tmp_path, group=group))
    assert {head for model in models for head in model.kv_heads(model.cache_specs[0])} == {0, 1, 2}
    most = max(len(model.kv_heads(model.cache_specs[0])) for model in models)
    assert {model.cache_bytes_per_token for model in models} == {2 * 2 * most * 16 * 4}


def test_every_rank_declares_the_same_caches(tmp_path):
    save_tiny(tmp_path, "qwen2", **CASES["qwen2, window"][1])
    kv_heads = ((0, 1), (0, 2), (1, 2))
    for model in rig.on_ranks(3, lambda group: load(tmp_path, group=group)):
        assert model.cache_specs == [Full(kv_heads, 16), Window(kv_heads, 16, 7)]


def test_a_model_with_experts_runs_from_a_tape(tmp_path, cpu, monkeypatch):
    save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    model, passes = load(tmp_path, cpu), []
    forward = model.layers[-1].forward
    monkeypatch.setattr(model.layers[-1], "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    paged_logits(model, SEQUENCES[:1], chunk=1)
    assert len(passes) == 1


@pytest.mark.parametrize("case", ["llama 3", "qwen3, yarn", "qwen2, window", "mixtral"])
def test_the_older_layout_of_config_json_means_the_same(tmp_path, case):
    reference = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    scaling = dict(reference.config.rope_parameters)
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    scaling = scaling | {"type": kind} if scaling else None
    rig.edit_config(tmp_path, ["rope_parameters", "layer_types", "head_dim"][: 2 if "qwen3" in case else 3])
    rig.edit_config(tmp_path, rope_theta=theta, rope_scaling=scaling)
    assert_close(paged_logits(load(tmp_path)), reference_logits(reference))


@pytest.mark.parametrize("case", ["llama, biases", "mistral", "qwen3, yarn", "mixtral", "qwen3 moe, a dense layer"])
def test_the_cpu_kernels_give_the_same_bits_however_the_tokens_are_batched(tmp_path, cpu, case):
    reference = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    model = load(tmp_path, cpu)
    alone = torch.cat([paged_logits(model, [ids], chunk=1) for ids in SEQUENCES])
    for chunk in (5, 64):
        assert torch.equal(paged_logits(model, chunk=chunk), alone)
    assert (alone - reference_logits(reference)).abs().median() < 0.01  # the cache is bfloat16


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_the_bits_are_the_same_on_three_ranks_too(tmp_path, model_type):
    save_tiny(tmp_path, model_type, **EXPERTS | {"num_experts": 37, "num_experts_per_tok": 8})

    def both_ways(group):
        model = load(tmp_path, select_backend("cpu", num_threads=1), group)
        return paged_logits(model, chunk=64), torch.cat([paged_logits(model, [ids], chunk=2) for ids in SEQUENCES])

    assert all(torch.equal(*pair) for pair in rig.on_ranks(3, both_ways))


@settings(derandomize=True, deadline=None)
@given(count=st.integers(1, 3000), size=st.integers(1, 16), multiple=st.sampled_from([1, 32]))
def test_shares_cover_a_dimension_in_order_and_none_is_empty(count, size, multiple):
    size = min(size, count)
    shares = split(count, size, "rows", preferred=multiple)
    assert len(shares) == size and all(shares)
    assert [row for share in shares for row in share] == list(range(count))


@settings(derandomize=True, deadline=None)
@given(count=st.integers(1, 3000), size=st.integers(1, 16), multiple=st.sampled_from([1, 24, 128]))
def test_a_required_multiple_is_met_or_refused(count, size, multiple):
    if count <= multiple * (size - 1):
        with pytest.raises(ValueError, match="cannot share"):
            split(count, size, "rows", multiple=multiple, preferred=32)
    else:
        shares = split(count, size, "rows", multiple=multiple, preferred=32)
        assert all(share and share.start % multiple == 0 for share in shares) and shares[-1].stop == count


@settings(derandomize=True, deadline=None)
@given(num_kv_heads=st.integers(1, 8), group_size=st.integers(1, 8), size=st.integers(1, 16))
def test_every_query_head_finds_its_kv_head_on_its_own_rank(num_kv_heads, group_size, size):
    num_heads = num_kv_heads * group_size
    shards = split_heads(num_heads, num_kv_heads, min(size, num_heads))
    found = [shard.kv[local] for shard in shards for local in shard.kv_head_of]
    assert found == [head // group_size for head in range(num_heads)]
