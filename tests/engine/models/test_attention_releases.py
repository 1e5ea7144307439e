"""What a tiny checkpoint hides. Each release has the sizes of its config.json, in its own spelling of the keys, and the
number of parameters that its files hold for the decoder."""

import json
import math

import pytest
import torch

from tailrace.engine.models import loading
from tailrace.engine.weights import RandomWeights
from tailrace.ipc.settings import Settings
from tailrace.launcher.model import resolve_model
from tests.engine.models import rig
from tests.engine.models.rig import load, paged_logits

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def sized(model_type, *sizes, **keys):
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **keys}


def wrapped(model_type, text, **keys):
    return {"model_type": model_type, "text_config": text, **keys}


def gemma4(*sizes, period=6, wrapper="gemma4", **keys):
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (sizes[0] // period)
    text = sized(f"{wrapper}_text", *sizes, vocab_size=262144, layer_types=kinds, final_logit_softcapping=30.0)
    return wrapped(wrapper, text | {"max_position_embeddings": 262144, "global_head_dim": 512} | keys)


BIG = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
# The 20 layers that share a cache have their own k_proj, v_proj and k_norm in the files all the same.
E2B_UNUSED = (16 * 256 + 4 * 512) * (2 * 1536 + 1)

# fmt: off
RELEASES = {  # the config, its context, and its parameters
    "gemma-3-27b-it": (
        wrapped("gemma3", sized(
            "gemma3_text", 62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024,
            rope_scaling={"factor": 8.0, "rope_type": "linear"},
        )), 131072, 27_009_346_304,
    ),
    "gemma-4-E2B-it": (
        gemma4(
            35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True, num_experts=None,
            hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144, max_position_embeddings=131072,
        ), 131072, 4_647_449_891 - E2B_UNUSED,
    ),
    "gemma-4-12B-it": (
        gemma4(48, 3840, 15360, 16, 8, wrapper="gemma4_unified", num_global_key_value_heads=1, **BIG),
        262144, 11_907_350_320,
    ),
    "gemma-4-26B-A4B-it": (
        gemma4(
            30, 2816, 2112, 16, 8, num_global_key_value_heads=2, enable_moe_block=True, num_experts=128,
            top_k_experts=8, moe_intermediate_size=704, **BIG,
        ), 262144, 25_233_141_790,
    ),
    "gemma-4-31B-it": (gemma4(60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **BIG), 262144, 30_697_345_340),
    "gpt-oss-20b": (
        sized(
            "gpt_oss", 24, 2880, 2880, 64, 8, vocab_size=201088, num_local_experts=32, max_position_embeddings=131072,
            rope_theta=150000,
            rope_scaling={"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
        ), 131072, 20_914_757_184,
    ),
    "GLM-4.5-Air": (
        sized(
            "glm4_moe", 46, 4096, 10944, 96, 8, vocab_size=151552, head_dim=128, attention_bias=True, rope_scaling=None,
            n_routed_experts=128, max_position_embeddings=131072, num_nextn_predict_layers=1,
        ), 131072, 106_852_251_264,
    ),
    "MiniMax-M2": (
        sized(
            "minimax_m2", 62, 3072, 1536, 48, 8, vocab_size=200064, rotary_dim=64, num_local_experts=256,
            max_position_embeddings=196608, sliding_window=None, eos_token_id=None,
        ), 196608, 228_689_764_864,
    ),
    "Devstral-Small-2-24B": (
        wrapped("mistral3", sized(
            "ministral3", 40, 5120, 32768, 32, 8, vocab_size=131072, max_position_embeddings=393216,
            rope_parameters={"type": "yarn", "rope_theta": 1e8, "factor": 48.0, "llama_4_scaling_beta": 0.1,
                             "original_max_position_embeddings": 8192, "mscale": 1.0, "mscale_all_dim": 1.0},
        ), tie_word_embeddings=False), 393216, 23_572_403_200,
    ),
    "Qwen3-VL-30B-A3B": (
        wrapped("qwen3_vl_moe", sized(
            "qwen3_vl_moe_text", 48, 2048, 6144, 32, 4, vocab_size=151936, head_dim=128, num_experts=128,
            moe_intermediate_size=768, max_position_embeddings=262144, rope_theta=5000000,
            rope_scaling={"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        ), tie_word_embeddings=False), 262144, 30_532_122_624,
    ),
    "Phi-4-mini": (
        sized(
            "phi3", 32, 3072, 8192, 24, 8, vocab_size=200064, tie_word_embeddings=True, partial_rotary_factor=0.75,
            max_position_embeddings=131072, original_max_position_embeddings=4096, sliding_window=262144,
            rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2] * 48},
        ), 131072, 3_836_021_760,
    ),
    "Llama-4-Scout": (
        wrapped("llama4", sized(
            "llama4_text", 48, 5120, 8192, 40, 8, vocab_size=202048, num_local_experts=16, no_rope_layers=[],
            max_position_embeddings=10485760,
            rope_scaling={"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0,
                          "original_max_position_embeddings": 8192},
        )), 10485760, None,
    ),
}
# fmt: on


class Tally(RandomWeights):
    """Notes the size of every tensor that is asked for. Matrices take no memory."""

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.bfloat16)
        self.sizes = {}

    def read(self, name, *shape, dtypes=()):
        self.sizes[name] = math.prod(shape)
        return torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta")


class Unpacked(rig.PlainBackend):
    """Keeps no weights, and of a layer's experts reads the first."""

    def pack(self, *weights):
        pass

    pack_gated = pack

    def pack_experts(self, spec, read):
        read(0)
        self.num_experts = len(spec.own)


@pytest.mark.parametrize("release", [name for name in RELEASES if RELEASES[name][2]])
def test_we_read_as_many_parameters_as_a_release_has(tmp_path, monkeypatch, release):
    config, _, num_parameters = RELEASES[release]
    (tmp_path / "config.json").write_text(json.dumps(config))
    tally, backend = Tally(), Unpacked(torch.device("cpu"), torch.float32)
    monkeypatch.setattr(loading, "RandomWeights", lambda *_: tally)
    load(tmp_path, backend, dummy=True)
    sizes = (size * (backend.num_experts if ".experts.0." in name else 1) for name, size in tally.sizes.items())
    assert sum(sizes) == num_parameters


@pytest.mark.parametrize("release", RELEASES)
def test_the_launcher_finds_the_context_of_a_release(tmp_path, release):
    config, context, _ = RELEASES[release]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve_model(Settings(model=str(tmp_path))).max_model_len == context


@pytest.mark.parametrize("release", RELEASES)
def test_heads_of_the_real_sizes_run_with_dummy_weights(tmp_path, cpu, release):
    """With few layers, tokens and experts, and a narrow stream and MLPs, to be quick."""
    config = RELEASES[release][0]
    text = config.get("text_config", config)
    fewer = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), rig.VOCABULARY) | {"num_hidden_layers": 1}
    fewer |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 64) | {"first_k_dense_replace": 0}
    fewer |= dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 2)
    fewer |= dict.fromkeys(("top_k_experts", "num_experts_per_tok"), 1)
    fewer |= {"hidden_size": 64} | ({"head_dim": 128} if "Phi" in release else {})
    if "layer_types" in text:
        count, shared = (4, 2) if "E2B" in release else (2, 0)
        fewer |= {"num_hidden_layers": count, "num_kv_shared_layers": shared}
        fewer["layer_types"] = text["layer_types"][-2:] * (count // 2)
    config = config | ({"text_config": text | fewer} if "text_config" in config else fewer)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, sequences = load(tmp_path, cpu, dummy=True), rig.SEQUENCES[1:2]
    logits = paged_logits(model, sequences)
    assert logits.isfinite().all() and torch.equal(paged_logits(model, sequences, chunk=2), logits)
