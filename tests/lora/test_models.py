"""Adapters on every native family and on quantized weights, against PEFT; and the adapters that are refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tailrace.engine.executor.lora.peft_weights import read_adapter
from tailrace.engine.kernels import select_backend
from tailrace.engine.layers.lora import LoraSlots
from tests.engine.kernels.cases import relative_error
from tests.engine.models.rig import PLAIN, assert_close, load, on_ranks, paged_logits, reference_logits, save_tiny
from tests.engine.models.test_wrappers import save_qwen
from tests.engine.quantization.rig import fp8_block, gptq_desc_act, quantize
from tests.gpu.families import CASES
from tests.lora.rig import save_adapter, tiny_llama

# They choose experts, or are folded into attention, so an adapter that changes one is refused.
NOT_ADAPTED = (".gate", ".router", ".router.proj", ".shared_expert_gate", ".kv_b_proj")


def slots_of(folder, backend=PLAIN, group=None):
    model = load(folder, backend, group, lora=LoraSlots(backend, 2, 8, 256))
    return model, model.lora


def adapted_logits(folder, adapter, size=1, backend=PLAIN):
    def work(group):
        model, slots = slots_of(folder, backend, group)
        slots.write(1, read_adapter(adapter, slots))
        slots.token_slots[:] = 1
        return paged_logits(model)

    return torch.cat(on_ranks(size, work), dim=1)


@pytest.mark.parametrize("case", [case for case in CASES if "-vl" not in case])
def test_a_family_with_all_its_projections_adapted_on_two_ranks(case, tmp_path):
    base = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    linears = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
    base.config.model_type = "any"  # or PEFT would take the names of dense projections for those of routed experts
    adapter, reference = save_adapter(base, target_modules=[name for name in linears if not name.endswith(NOT_ADAPTED)])
    assert relative_error(reference_logits(reference), reference_logits(base)) > 0.05
    assert_close(adapted_logits(tmp_path, adapter, 2), reference_logits(reference))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True},
        {"rank_pattern": {"v_proj": 7, "layers.1.mlp.down_proj": 2}, "alpha_pattern": {"o_proj": 20}},
        {"target_modules": ["q_proj"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_what_peft_lets_vary(options, size):
    folder, base = tiny_llama()
    adapter, reference = save_adapter(base, **options)
    assert_close(adapted_logits(folder, adapter, size), reference_logits(reference))


@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "int4"])
def test_on_the_cpu_kernels_an_adapter_is_about_as_exact_as_the_weights_under_it(quantization):
    (folder, base), backend = tiny_llama(), select_backend("cpu", quantization=quantization, num_threads=1)
    adapter, reference = save_adapter(base, lora_alpha=12)
    found, error_of_base = (
        adapted_logits(folder, adapter, backend=backend),
        paged_logits(load(folder, backend)).dist(reference_logits(base)),
    )
    assert found.dist(reference_logits(reference)) < 2 * error_of_base < found.dist(reference_logits(base))


@pytest.mark.parametrize("write", [fp8_block, gptq_desc_act])
def test_over_a_quantized_checkpoint_on_two_ranks(write, tmp_path):
    save_tiny(folder := tmp_path / "model", "llama", intermediate_size=128)
    base = transformers.AutoModelForCausalLM.from_pretrained(quantize(folder, write), dtype=torch.float32)
    adapter, reference = save_adapter(base)
    assert_close(adapted_logits(folder, adapter, 2), reference_logits(reference))


def test_on_the_decoder_of_a_model_that_takes_images(tmp_path):
    save_qwen(tmp_path, "qwen2_5_vl")
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    adapter, reference = save_adapter(base, target_modules=["q_proj", "o_proj"])
    model = load(tmp_path, with_tower=False, lora=(slots := LoraSlots(PLAIN, 1, 8, 256)))
    slots.write(0, read_adapter(adapter, slots))
    slots.token_slots[:] = 0
    assert_close(paged_logits(model), reference_logits(reference))
    with pytest.raises(ValueError, match=r"it changes model\.visual"):
        read_adapter(save_adapter(base, target_modules=["q_proj", "qkv"])[0], slots)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"r": 9}, "--max-lora-rank is 8"),
        ({"bias": "all"}, "biases"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
    ],
)
def test_a_variant_that_is_not_computed_is_refused_by_name(options, message):
    folder, base = tiny_llama()
    with pytest.raises(ValueError, match=message):
        read_adapter(save_adapter(base, **options)[0], slots_of(folder)[1])


QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.pop(f"{QUERIES}.lora_B.weight"), "needs a lora_A and a lora_B"),
        (lambda own: own[f"{QUERIES}.lora_A.weight"].fill_(torch.nan), "not finite"),
        (lambda own: own.update({f"{QUERIES}.lora_A.weight": torch.ones(4, 5)}), "made for another model"),
        (lambda own: own.update({f"x.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}), "the model lacks"),
        (lambda own: own.update({"lm_head.weight": torch.ones(211, 96)}), "retrained embeddings"),
        (lambda own: own.clear(), "no lora_A"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    folder, base = tiny_llama()
    adapter, _ = save_adapter(base)
    change(tensors := {name: x.clone() for name, x in load_file(adapter / "adapter_model.safetensors").items()})
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        read_adapter(adapter, slots_of(folder)[1])


def test_a_config_that_an_editor_saved_with_a_byte_order_mark():
    folder, base = tiny_llama()
    adapter, reference = save_adapter(base)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text())), encoding="utf-8-sig")
    assert_close(adapted_logits(folder, adapter), reference_logits(reference))
