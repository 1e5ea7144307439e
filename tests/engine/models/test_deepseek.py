"""The families with latent attention."""

import json
import re

import pytest
import torch

from tailrace.engine.kernels import select_backend
from tailrace.engine.layers import Loader
from tailrace.engine.models import SingleRank
from tailrace.engine.models.registry import FAMILIES
from tailrace.engine.quantization import select_format
from tailrace.engine.weights import Weights
from tailrace.ipc.cache_spec import Latent
from tests.engine.models import rig
from tests.engine.models.rig import SEQUENCES, assert_close, load, paged_logits, reference_logits

LATENT = {"q_lora_rank": 24, "kv_lora_rank": 40, "qk_nope_head_dim": 12, "qk_rope_head_dim": 16, "v_head_dim": 20}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "first_k_dense_replace": 1}
BASE = LATENT | EXPERTS | {"num_key_value_heads": 6, "n_group": 4, "topk_group": 2}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
CASES = {
    "deepseek": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "direct queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}),
    "biases": ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False, "rms_norm_eps": 0.1}),
    "glm": ("glm4_moe_lite", {"n_group": 1, "topk_group": 1, "mlp_layer_types": ["sparse", "dense"]}),
}


def with_corrections(reference):
    """They are buffers, which `rig.randomize` leaves at zero."""
    for name, buffer in reference.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=torch.Generator().manual_seed(1)) / 4)
    return reference


def save(folder, case):
    model_type, options = CASES[case]
    reference = with_corrections(rig.save_tiny(folder, model_type, **BASE | options))
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("case", CASES)
def test_they_give_the_logits_of_transformers_on_any_number_of_ranks(tmp_path, case):
    expected = reference_logits(save(tmp_path, case))
    assert_close(rig.sharded_logits(tmp_path, 1), expected)
    assert_close(rig.sharded_logits(tmp_path, 4, expert_parallel=case == "glm"), expected)


@pytest.mark.parametrize("stack", ["layers", "blocks"])  # as released, and as transformers saves it
def test_kimi_is_read_out_of_its_wrapper(tmp_path, stack):
    expected = reference_logits(save(tmp_path, "deepseek"))
    text = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"}
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    towers = {name: torch.ones(1) for name in ("mm_projector.proj.0.bias", "vision_tower.patch_embed.proj.bias")}

    def wrap(stored):
        return towers | {f"language_model.{name.replace('layers', stack)}": each for name, each in stored.items()}

    rig.edit_tensors(tmp_path, wrap)
    assert_close(rig.sharded_logits(tmp_path, 2), expected)


def test_the_cpu_kernels_give_the_same_bits_however_the_tokens_are_batched(tmp_path):
    reference = save(tmp_path, "deepseek")

    def both_ways(group):
        model = load(tmp_path, select_backend("cpu", num_threads=1), group, expert_parallel=True)
        assert model.cache_specs == [Latent(56)] * 2
        return paged_logits(model, chunk=64), torch.cat([paged_logits(model, [ids], chunk=1) for ids in SEQUENCES])

    together, alone = (torch.cat(shards, dim=1) for shards in zip(*rig.on_ranks(3, both_ways), strict=True))
    assert torch.equal(together, alone)
    assert (alone - reference_logits(reference)).abs().median() < 0.01  # the cache is bfloat16


def test_the_layer_that_predicts_a_further_token_is_skipped(tmp_path):
    save(tmp_path, "glm")
    rig.edit_config(tmp_path, num_nextn_predict_layers=1)
    rig.edit_tensors(tmp_path, lambda stored: stored | {"model.layers.2.eh_proj.weight": torch.ones(1)})
    assert len(load(tmp_path).cache_specs) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 3}, "equal groups"),
        ({"topk_group": 5}, "topk_group is above n_group"),
        ({"topk_group": 1}, "num_experts_per_tok is above"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_routing_that_would_be_wrong_is_refused(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | BASE | {"model_type": "glm4_moe_lite"} | changes))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, dummy=True)


class Inventory(Weights):
    """Notes the tensors that are asked for, and takes no memory for them."""

    def __init__(self):
        self.names, self.unread, self.shapes = (), set(), {}

    def read(self, name, *shape, dtypes=()):
        self.shapes[re.sub(r"^model\.(layers\.)?|(?<=experts\.)\d+\.|\.weight$", "", name)] = list(shape)
        return torch.empty(shape, device="meta")


def tensors_of_release(vocabulary, hidden, query_rank, queries, kv, values, dense, experts, width):
    """As their weight indices list them, for the first layer and one with experts."""
    shapes = {"embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "norm": [hidden]}
    attention = {"q_a_proj": [query_rank, hidden], "q_a_layernorm": [query_rank], "q_b_proj": [queries, query_rank]}
    attention |= {"kv_a_proj_with_mqa": [576, hidden], "kv_a_layernorm": [512], "kv_b_proj": [kv, 512]}
    for layer in (0, 1):
        shapes |= {f"{layer}.self_attn.{name}": each for name, each in attention.items()}
        shapes |= {f"{layer}.self_attn.o_proj": [hidden, values]}
        shapes |= {f"{layer}.{name}_layernorm": [hidden] for name in ("input", "post_attention")}
    for mlp, size in {"0.mlp": dense, "1.mlp.experts": width, "1.mlp.shared_experts": width}.items():
        shapes |= {f"{mlp}.{name}_proj": [size, hidden] for name in ("gate", "up")} | {
            f"{mlp}.down_proj": [hidden, size]
        }
    return shapes | {"1.mlp.gate": [experts, hidden], "1.mlp.gate.e_score_correction_bias": [experts]}


KIMI = {"vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
RELEASES = {
    "DeepSeek-R1": ("deepseek_v3", {}, (129280, 7168, 1536, 24576, 32768, 16384, 18432, 256, 2048)),
    "Kimi-K2.5": ("kimi_k2", KIMI, (163840, 7168, 1536, 12288, 16384, 8192, 18432, 384, 2048)),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}, (154880, 2048, 768, 5120, 8960, 5120, 10240, 64, 1536)),
}


@pytest.mark.parametrize("release", RELEASES)
def test_they_read_the_tensors_of_the_real_releases(tmp_path, release):
    model_type, config, sizes = RELEASES[release]
    weights, backend = Inventory(), rig.PlainBackend(torch.device("meta"), torch.bfloat16)
    loader = Loader(tmp_path, weights, select_format({}), backend, SingleRank(), 64, lambda done, total: None)
    model = FAMILIES[model_type].load(config | {"num_hidden_layers": 2, "first_k_dense_replace": 1}, loader)
    assert weights.shapes == tensors_of_release(*sizes)
    assert model.cache_bytes_per_token == 2 * 576 * 2
