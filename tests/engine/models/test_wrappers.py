"""Decoders inside wrappers, and the tensors that a checkpoint may have beside those that we read."""

import json

import pytest
import torch
import transformers

from tailrace.ipc.settings import Settings
from tailrace.ipc.wrappers import WRAPPERS, unwrap
from tailrace.launcher.model import resolve_model
from tests.engine.models import rig
from tests.engine.models.rig import assert_close, edit_tensors, load, paged_logits, reference_logits, save_tiny
from tests.engine.models.test_attention_families import CASES

QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}}


def save_qwen(folder, model_type, **options):
    text = rig.TINY | MROPE | options
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(QWEN_TOWER))
    model = rig.randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return reference_logits(model)


def text_logits(folder):
    return paged_logits(load(folder, with_tower=False))


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrapper_assumes_of_its_decoder_what_transformers_does(model_type):
    theirs = transformers.AutoConfig.for_model(model_type)
    ours = unwrap({"model_type": model_type})
    assert ours.pop("tie_word_embeddings") == theirs.tie_word_embeddings
    assert ours == {key: getattr(theirs.text_config, key) for key in ours}


def test_qwen2_5_vl_may_have_its_keys_on_one_level(tmp_path):
    expected = save_qwen(tmp_path, "qwen2_5_vl")
    assert_close(text_logits(tmp_path), expected)
    older = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
    rig.edit_config(tmp_path, ["text_config"], **rig.TINY, **older)
    assert_close(text_logits(tmp_path), expected)


@pytest.mark.parametrize("width", [40, 48, 96])  # the last two make one of the stacks square
def test_qwen3_vl_may_store_its_experts_either_way_round(tmp_path, width):
    expected = save_qwen(tmp_path, "qwen3_vl_moe", num_experts=5, moe_intermediate_size=width)
    assert_close(text_logits(tmp_path), expected)
    edit_tensors(tmp_path, lambda ts: {name: t.mT.contiguous() if ".experts." in name else t for name, t in ts.items()})
    assert_close(text_logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("decoder", "head"),
    [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")],
)
def test_a_decoder_and_its_head_are_found_under_either_name(tmp_path, decoder, head):
    expected = reference_logits(save_tiny(tmp_path, "mistral"))
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    tower = {"vision_tower.ln_pre.weight": torch.ones(2), "model.multi_modal_projector.norm.weight": torch.ones(2)}

    def renamed(name):
        return name.replace("lm_head.", head) if "lm_head" in name else decoder + name.removeprefix("model.")

    edit_tensors(tmp_path, lambda tensors: tower | {renamed(name): tensor for name, tensor in tensors.items()})
    assert_close(text_logits(tmp_path), expected)
    rig.edit_config(tmp_path, architectures=["Mistral3ForSequenceClassification"])
    with pytest.raises(ValueError, match="Mistral3ForSequenceClassification"):
        load(tmp_path)


def test_the_token_that_ends_a_turn_may_be_in_the_outer_config_alone(tmp_path):
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    info = resolve_model(Settings(model=str(tmp_path)))
    assert (info.eos_token_ids, info.vocab_size) == ([1, 106], 262208)


@pytest.mark.parametrize("model_type", ["llama", "gemma"], ids=["native", "transformers"])
def test_only_listed_tensors_may_be_left_unread(tmp_path, model_type):
    expected = reference_logits(save_tiny(tmp_path, model_type, num_nextn_predict_layers=1))
    listed = ("mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(2) for name in listed})
    assert_close(paged_logits(load(tmp_path)), expected)
    for name in ("score.weight", "model.norm.bias", "model.layers.3.mlp.up_proj.weight"):  # each sorts before the last
        edit_tensors(tmp_path, lambda tensors, name=name: tensors | {name: torch.ones(2)})
        with pytest.raises(ValueError, match=f"does not use: {name}"):
            load(tmp_path)


def test_a_layer_that_shares_a_cache_may_still_have_weights_for_one(tmp_path):
    expected = reference_logits(save_tiny(tmp_path, CASES["gemma 4 E"][0], **CASES["gemma 4 E"][1]))
    unused = [f"model.layers.5.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(2) for name in unused})
    model = load(tmp_path)
    assert_close(paged_logits(model), expected)
    assert len(model.cache_specs) == 4
