"""Pictures through a worker's processor, the scheduler and a rank, against transformers' processor and model."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tailrace.engine.models.vision import TOWERS
from tailrace.ipc.generation import Array, Prompt
from tailrace.ipc.token_ids import pack
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.reader import PROCESSORS, ImageReader, find_processor
from tests.engine.executor.rig import Engine, new_folder
from tests.engine.models import rig
from tests.workers.images.test_chat import noise, url_of

IMAGE, OPENING, CLOSING = 200, 201, 202
TOKENS = dict.fromkeys(["<|image_pad|>", "<image_soft_token>", "<|image|>"], IMAGE)
TOKENS |= {"<start_of_image>": OPENING, "<|image>": OPENING, "<end_of_image>": CLOSING, "<image|>": CLOSING}
PICTURES = [noise(90, 50), noise(33, 70)]
TEXT = rig.TINY | {"max_position_embeddings": 512}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def qwen(text, sections, rope=None, **vision):
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": sections, **(rope or {})}
    vision |= {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "out_hidden_size": 96}
    config = {"text_config": TEXT | text | {"rope_parameters": rope}, "vision_config": vision | {"patch_size": 8}}
    config |= {"image_token_id": IMAGE, "video_token_id": 203}
    return config, "Qwen2VLImageProcessorPil", {"patch_size": 8, "min_pixels": 4 * 16**2, "max_pixels": 12 * 16**2}


def gemma4(text, vision):
    text = TEXT | GEMMA | {"global_head_dim": 32, "use_bidirectional_attention": "vision"} | text
    config = {"text_config": text, "vision_config": vision | {"patch_size": 2}, "image_token_id": IMAGE}
    return config, "Gemma4ImageProcessorPil", {"patch_size": 2, "max_soft_tokens": 70}


DEEP = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HALF = {"partial_rotary_factor": 0.5}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 80}
GEMMA4_ENCODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
CASES = {
    "qwen2_5_vl": qwen({}, [2, 3, 3], fullatt_block_indexes=[1], window_size=32),
    "qwen3_vl": qwen({"num_hidden_layers": 3}, [4, 2, 2], **DEEP),
    "qwen3_vl_moe": qwen(EXPERTS, [4, 2, 2], **DEEP),
    "qwen3_5": qwen(DELTA, [2, 1, 1], HALF, num_position_embeddings=16),
    "qwen3_5_moe": qwen(DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}, [2, 1, 1], HALF),
    "gemma3": (
        {
            "text_config": TEXT | GEMMA,
            "vision_config": ENCODER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
            "image_token_index": IMAGE,
            "mm_tokens_per_image": 16,
        },
        "Gemma3ImageProcessorPil",
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": gemma4({"hidden_size_per_layer_input": 0}, GEMMA4_ENCODER),
    "gemma4 E": gemma4(
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 211, "use_bidirectional_attention": None},
        GEMMA4_ENCODER,
    ),
    "gemma4_unified": gemma4({}, {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 32}),
}


def encode(text):
    pattern = "|".join(map(re.escape, TOKENS)) + "|."
    return pack([TOKENS.get(piece) or ord(piece) for piece in re.findall(pattern, text, re.DOTALL)])


@cache
def checkpoint(case):
    """The folder, and transformers' model and image processor."""
    (config, processor, settings), folder = CASES[case], new_folder()
    config = transformers.AutoConfig.for_model(case.split()[0], **json.loads(json.dumps(config)))
    model = rig.randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return folder, model, getattr(transformers, processor)(**settings)


def reader_of(case):
    return ImageReader(find_processor(checkpoint(case)[0]), max_pixels=10**6)


def prompt_of(case, pictures=PICTURES):
    mark = find_processor(checkpoint(case)[0]).placeholder
    text = f"Here is a picture: {mark} and then: {mark}, so?"
    return reader_of(case).from_chat(text, [url_of(picture) for picture in pictures], encode, 512)


def tensors_of(case):
    tensors = dict(checkpoint(case)[2](images=PICTURES, return_tensors="pt"))
    tensors.pop("num_crops", None), tensors.pop("num_soft_tokens_per_image", None)
    if case == "gemma4_unified":  # its own processor needs torchvision, and gives the same in patches of one token
        settings = CASES[case][2] | {"patch_size": 6, "pooling_kernel_size": 1}
        tensors = transformers.Gemma4ImageProcessorPil(**settings)(images=PICTURES, return_tensors="pt")
        tensors = {name: tensors[name] for name in ("pixel_values", "image_position_ids")}
    return tensors


def engine_of(case, **settings):
    return Engine(checkpoint(case)[0], load_format="auto", **settings)


SAMPLING = {"ignore_eos": True, "max_tokens": 6, "logprobs": 0, "banned": [[IMAGE], [203]]}


@pytest.mark.parametrize("case", CASES)
def test_pictures_give_the_logprobs_of_transformers_in_steps_that_cut_through_them(case):
    prompt = prompt_of(case)
    output = engine_of(case, backend="plain", dtype="float32", max_num_batched_tokens=7).generate(prompt, **SAMPLING)
    ids = torch.tensor([[*prompt.token_ids, *output.token_ids[:-1]]])
    kinds = {"token_type_ids" if case == "gemma3" else "mm_token_type_ids": (ids == IMAGE).long()}
    with torch.inference_mode():
        logits = checkpoint(case)[1](input_ids=ids, use_cache=False, **kinds, **tensors_of(case)).logits[0, -6:]
    expected = logits.log_softmax(-1)[range(6), output.token_ids]
    rig.assert_close(torch.tensor([each.logprob for each in output.logprobs]), expected)


@pytest.mark.parametrize("case", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_the_bits_are_the_same_alone_chunked_batched_cached_drafted_and_after_a_death(case):
    requests = [(prompt_of(case), SAMPLING), (prompt_of(case, PICTURES[::-1]), SAMPLING), ([5, 6, 7] * 9, SAMPLING)]
    expected = engine_of(case, enable_prefix_caching=False).alone(requests)
    engine = engine_of(case, max_num_batched_tokens=11, speculative="ngram")
    assert engine.together(requests) == engine.together(requests) == expected
    assert engine.totals.cached_tokens
    engine = engine_of(case, max_num_batched_tokens=11, async_scheduling=True)
    outputs = [engine.submit(prompt, **sampling) for prompt, sampling in requests]
    engine.run(num_turns=7)
    engine.replace_rank()
    engine.run()
    assert outputs == expected


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4 E"])
def test_two_ranks_embed_an_image_as_one_does(case):
    folder, image = checkpoint(case)[0], prompt_of(case).images[0]
    embed = torch.inference_mode()(lambda group: rig.load(folder, group=group).embed_image(image))
    assert all(torch.equal(rows, embed(None)) for rows in rig.on_ranks(2, embed))


def as_array(values):
    return Array(str(values.dtype), list(values.shape), values.tobytes())


def as_a_gateway_sends(case, **changes):
    prompt, tensors = prompt_of(case), {name: value.numpy() for name, value in tensors_of(case).items()}
    flat_keys = {}
    if "image_grid_thw" in tensors:
        tensors["patches_per_image"] = tensors["image_grid_thw"].prod(-1)
        flat_keys = {"pixel_values": "patches_per_image"}
    tensors |= {name: change(tensors[name]) for name, change in changes.items()}
    inputs = Preprocessed(
        tensors={name: as_array(values) for name, values in tensors.items()},
        placeholders=[(image.positions[0], len(image.positions)) for image in prompt.images],
        batched_keys=[name for name in tensors if name not in flat_keys],
        flat_keys=flat_keys,
    )
    return reader_of(case).from_tensors(list(prompt.token_ids), inputs)


@pytest.mark.parametrize("case", ["qwen2_5_vl", "gemma3", "gemma4", "gemma4_unified"])
@torch.inference_mode()
def test_a_gateways_tensors_give_the_embeddings_of_the_pictures(case):
    model = rig.load(checkpoint(case)[0])
    for sent, ours in zip(as_a_gateway_sends(case).images, prompt_of(case).images, strict=True):
        assert (sent.positions, sent.grid, sent.attends_both_ways) == (
            ours.positions,
            ours.grid,
            ours.attends_both_ways,
        )
        rig.assert_close(model.embed_image(sent), model.embed_image(ours))


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("qwen2_5_vl", {"image_grid_thw": lambda grid: grid + 1}, "must be 1 and two multiples of 2"),
        ("qwen2_5_vl", {"image_grid_thw": lambda grid: grid * [1, 2, 2]}, "pixel_values has shape"),
        ("qwen2_5_vl", {"image_grid_thw": lambda grid: grid.astype(np.float32)}, "must have an integer dtype"),
        ("qwen2_5_vl", {"pixel_values": lambda pixels: np.roll(pixels, 1)}, "video is not supported"),
        ("gemma3", {"pixel_values": lambda pixels: pixels[..., :16]}, r"has shape \[3, 32, 16\]"),
        ("gemma4", {"image_position_ids": lambda ids: ids[:, ::-1]}, "row by row"),
        ("gemma4", {"image_position_ids": lambda ids: ids * 2**40}, "row by row"),
        ("gemma4", {"image_position_ids": lambda ids: ids * 0 - 1}, "row by row"),
        ("gemma4", {"pixel_values": lambda pixels: pixels[:, 1:]}, "pixel_values has shape"),
    ],
)
def test_a_gateways_wrong_tensors_are_refused(case, changes, cause):
    with pytest.raises(ValueError, match=cause):
        as_a_gateway_sends(case, **changes)


@pytest.mark.parametrize("settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_text_is_the_same_with_the_tower_left_out(settings):
    engine, prompt = engine_of("qwen3_vl", **settings), Prompt(encode("Only text."))
    assert engine.rank.runner.model.tower is None
    assert engine.generate(prompt, **SAMPLING) == engine_of("qwen3_vl").generate(prompt, **SAMPLING)


def test_a_checkpoint_without_its_tower_names_the_flag(tmp_path):
    checkpoint("qwen2_5_vl")[1].save_pretrained(tmp_path)
    rig.edit_tensors(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "visual" not in name})
    with pytest.raises(ValueError, match=r"no tensor model\.visual.*--language-model-only"):
        rig.load(tmp_path)
    assert rig.load(tmp_path, with_tower=False).tower is None


def test_the_workers_and_the_ranks_know_the_same_families():
    assert PROCESSORS.keys() == TOWERS.keys()
