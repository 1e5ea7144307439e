import json
import subprocess
import sys

import msgspec
import pytest
import torch
import transformers
from msgspec.structs import replace

from tailrace.engine.layers.rotary import parse_rope
from tailrace.engine.models.registry import FAMILIES
from tailrace.ipc.generation import Image
from tests.engine.models import rig
from tests.engine.models.rig import assert_close, edit_config, edit_tensors, load, paged_logits, reference_logits

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def reference(tmp_path):
    return rig.save_tiny(tmp_path, "llama")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_load(tmp_path, reference, dtype):
    edit_tensors(tmp_path, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    assert_close(paged_logits(load(tmp_path)), reference_logits(reference))


def test_a_checkpoint_may_span_files_but_needs_them_all(tmp_path):
    reference = rig.save_tiny(tmp_path, "llama", max_shard_size="200KB")
    progress = []
    model = load(tmp_path, on_progress=lambda *done: progress.append(done))
    assert_close(paged_logits(model), reference_logits(reference))
    assert progress == [(1, 2), (2, 2)]
    second = sorted(tmp_path.glob("*.safetensors"))[1]
    second.unlink()
    with pytest.raises(ValueError, match=f"{second.name} is missing"):
        load(tmp_path)


def test_tied_embeddings_are_stored_once_under_either_name(tmp_path):
    expected = reference_logits(rig.save_tiny(tmp_path, "llama", tie_word_embeddings=True))
    table, head = "model.embed_tokens.weight", "lm_head.weight"
    for change in (
        lambda tensors: tensors,
        lambda tensors: tensors | {head: tensors[table].clone()},
        lambda tensors: {name: tensor for name, tensor in tensors.items() if name != table},
    ):
        edit_tensors(tmp_path, change)
        model = load(tmp_path)
        assert model.vocabulary.head is model.vocabulary.embeddings
        assert_close(paged_logits(model), expected)


def test_a_head_of_its_own_outweighs_the_claim_that_it_is_tied(tmp_path, reference):
    edit_config(tmp_path, tie_word_embeddings=True)
    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_close(paged_logits(load(tmp_path)), expected)


def meaning(raw):
    """A family's config, with each key that has two spellings, or a default that follows from others, resolved."""
    config = FAMILIES[raw["model_type"]].code.Config.parse(raw)
    if hasattr(config, "text"):
        return meaning(config.text)
    keys = msgspec.structs.asdict(config)
    if hasattr(config, "rope_of"):
        keys["rope_parameters"] = [{"rope_type": "default"} | config.rope_of(kind) for kind in config.kinds]
    else:
        rope = parse_rope(config)
        keys["rope_parameters"] = replace(rope, beta_fast=rope.beta_fast or 32, beta_slow=rope.beta_slow or 1)
    keys["rope_theta"] = keys["partial_rotary_factor"] = None
    if hasattr(config, "heads_of"):
        keys["per_layer_config"] = list(map(config.heads_of, config.kinds))
    if hasattr(config, "has_rope"):
        keys["no_rope_layers"] = config.has_rope
        keys["moe_layers"] = list(map(config.has_experts, range(config.num_hidden_layers)))
    keys["num_key_value_heads"] = keys["head_dim"] = getattr(config, "latent_heads", config.heads)
    keys["mlp_only_layers"] = keys.get("mlp_only_layers") or []
    keys["layer_types"] = getattr(config, "windows", None)
    keys["full_attn_idxs"] = getattr(config, "layer_kinds", None)
    keys["mamba_d_head"] = getattr(config, "mamba_heads", None)
    if "mlp_layer_types" in keys:
        keys["mlp_layer_types"] = [config.has_experts(index) for index in range(config.num_hidden_layers)]
    if not keys.get("use_sliding_window", True):
        del keys["sliding_window"]
    return keys


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"kimi_k2"}))  # another name for deepseek_v3
def test_keys_left_out_mean_what_they_mean_to_transformers(model_type):
    assert meaning({"model_type": model_type}) == meaning(transformers.AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types does not have"),
        ("mistral", {"layer_types": ["full_attention", "conv"]}, "layers of type conv"),
        ("mixtral", {"num_experts_per_tok": 9}, "above the number of experts"),
        ("idefics3", {"text_config": rig.TINY | {"model_type": "gpt2"}}, "cannot load architecture idefics3"),
    ],
)
def test_a_family_refuses_its_own_keys(tmp_path, model_type, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | {"model_type": model_type} | changes))
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, dummy=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized by hqq are not supported"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE scaling 'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "RoPE parameters by layer type"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": 32}, "beyond 32 tokens"),
        ({"num_key_value_heads": 4}, "not a multiple of num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 128}, r"down_proj.weight has shape \[96, 136\]"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification.*not a causal"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model.*not supported"),
        ({"model_type": "nonesuch"}, "'nonesuch' is not supported"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, reference, changes, cause):
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors | {UP: tensors[UP].to(torch.int8)}, "torch.int8, and no quantization"),
        (lambda tensors: tensors | {UP: tensors[UP].to(torch.float8_e4m3fn)}, "float8_e4m3fn, and no quantization"),
        (lambda tensors: tensors | {f"{UP}_scale": torch.ones(1)}, f"does not use: {UP}_scale"),
        (lambda tensors: {name: tensors[name] for name in tensors if name != UP}, f"no tensor {UP}"),
    ],
)
def test_a_tensor_that_we_cannot_honour_is_refused_by_name(tmp_path, reference, change, cause):
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_damaged_folders_are_explained(tmp_path, reference):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is corrupt"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"convert pytorch_model\.bin to safetensors"):
        load(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"cannot read .*config\.json"):
        load(tmp_path / "elsewhere")


def test_more_ranks_than_heads_are_refused(tmp_path, reference):
    with pytest.raises(ValueError, match="6 attention heads among 7 ranks"):
        rig.on_ranks(7, lambda group: load(tmp_path, group=group))


def test_a_text_model_refuses_an_image(tmp_path, reference):
    with pytest.raises(ValueError, match="does not take images"):
        load(tmp_path).embed_image(Image(b"", [0], {}))


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "mixtral"])
def test_dummy_weights_need_only_a_config_and_are_one_model_on_any_number_of_ranks(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(rig.TINY | {"model_type": model_type}))
    whole = rig.sharded_logits(tmp_path, 1, dummy=True)
    assert whole.std() > 0.05
    assert_close(rig.sharded_logits(tmp_path, 2, dummy=True), whole)


MEASURE = """
import sys
from tailrace.engine.kernels import select_backend
from tailrace.engine.models import SingleRank, load_model

def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024

backend = select_backend("cpu")
before = megabytes("VmRSS")
model = load_model(sys.argv[1], backend, SingleRank(), max_model_len=2048)
print(megabytes("VmHWM") - before, "transformers" in sys.modules)
"""


def test_a_real_model_loads_without_transformers_or_a_second_copy():
    folder = rig.hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    peak, has_transformers = subprocess.check_output([sys.executable, "-c", MEASURE, folder], text=True).split()
    weights = 257
    assert weights < float(peak) < 1.2 * weights
    assert has_transformers == "False"
