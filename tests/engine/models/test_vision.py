import json

import pytest
import torch
import transformers
from msgspec.structs import replace

from tailrace.ipc.generation import Array, Image
from tests.engine.models import rig
from tests.engine.models.rig import assert_close, load

IMAGE_TOKEN, SIDE, TOKENS_PER_TILE = 200, 32, 4
TOKEN_IDS = [5, 6, *[IMAGE_TOKEN] * 4, 7, *[IMAGE_TOKEN] * 8, 8, 9]
POSITIONS = [position for position, token_id in enumerate(TOKEN_IDS) if token_id == IMAGE_TOKEN]
BYTES = torch.randint(256, (3, 3, SIDE, SIDE), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
PIXELS = (BYTES / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(DEVIATION).view(3, 1, 1)


def as_array(tensor):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return Array(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data)


def image_of(pixels, **more):
    return Image(b"", POSITIONS, {name: as_array(value) for name, value in {"pixel_values": pixels, **more}.items()})


@torch.inference_mode()
def logits_with(model, image, token_ids=TOKEN_IDS, chunk=5):
    hidden = model.embed(torch.tensor(token_ids))
    hidden[image.positions] = model.embed_image(image)
    return rig.paged_logits(model, [token_ids], chunk, embeddings=[hidden])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=rig.TINY | {"model_type": "llama"},
        vision_config=sizes | {"image_size": SIDE, "patch_size": 8},
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
    )
    model = rig.randomize(transformers.Idefics3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": DEVIATION}))
    return folder, torch.no_grad()(lambda **inputs: model(torch.tensor([TOKEN_IDS]), **inputs).logits[0])


@pytest.mark.parametrize("size", [1, 2, 4])
def test_an_image_gives_the_logits_of_transformers_on_any_number_of_ranks(tiny, size):
    folder, reference = tiny
    shards = rig.on_ranks(size, lambda group: logits_with(load(folder, group=group), image_of(PIXELS)))
    assert_close(torch.cat(shards, dim=1), reference(pixel_values=PIXELS[None]))


@pytest.mark.parametrize(("size", "num_tiles"), [(1, [1, 1, 1]), (2, [2, 1]), (4, [3])])
def test_the_parts_of_an_image_have_a_tile_for_each_rank_and_give_the_bits_of_the_whole(tiny, size, num_tiles):
    mask = torch.ones(3, SIDE, SIDE, dtype=torch.uint8)
    mask[2, 12:] = 0
    image = image_of(PIXELS, pixel_attention_mask=mask)

    @torch.inference_mode()
    def check(group):
        model = load(tiny[0], group=group)
        parts = model.split_image(image)
        in_parts, whole = torch.cat([model.embed_image(part) for part in parts]), model.embed_image(image)
        assert [len(part.positions) // TOKENS_PER_TILE for part in parts] == num_tiles
        assert [position for part in parts for position in part.positions] == POSITIONS
        assert torch.equal(in_parts, whole)

    rig.on_ranks(size, check)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint8])
def test_pixels_may_be_narrow_floats_or_raw_bytes(tiny, dtype):
    folder, reference = tiny
    sent, meant = (BYTES, PIXELS) if dtype == torch.uint8 else (PIXELS.to(dtype), PIXELS.to(dtype).float())
    assert_close(logits_with(load(folder), image_of(sent)), reference(pixel_values=meant[None]))


def test_the_pixel_mask_is_honoured(tiny):
    folder, reference = tiny
    mask = torch.ones(3, SIDE, SIDE, dtype=torch.int64)
    mask[1, 12:], mask[2, :, 20:] = 0, 0
    ours = logits_with(load(folder), image_of(PIXELS, pixel_attention_mask=mask))
    assert_close(ours, reference(pixel_values=PIXELS[None], pixel_attention_mask=mask[None]))
    assert not torch.allclose(ours, reference(pixel_values=PIXELS[None]), atol=0.01)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (image_of(PIXELS[:2]), r"shape \[2, 3, 32, 32\]"),
        (image_of(PIXELS[..., :16]), r"shape \[3, 3, 32, 16\]"),
        (image_of(PIXELS.long()), "is int64"),
        (image_of(PIXELS, pixel_attention_mask=BYTES), "pixel_attention_mask has shape"),
        (replace(image_of(PIXELS), positions=POSITIONS[1:]), "4 positions a tile"),
        (Image(b"", POSITIONS, {"pixel_values": Array("uint8", list(BYTES.shape), b"abc")}), "has 3 bytes"),
        (Image(b"", POSITIONS, {}), "no pixel_values"),
    ],
)
def test_a_wrong_image_is_refused(tiny, image, cause):
    model = load(tiny[0])
    with pytest.raises(ValueError, match=cause):
        model.embed_image(image)
    with pytest.raises(ValueError):
        model.embed_image(model.split_image(image)[0])


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny[0] / "config.json").read_text())
    model = load(tmp_path, dummy=True)
    assert not torch.allclose(logits_with(model, image_of(BYTES)), logits_with(model, image_of(255 - BYTES)))


def test_real_smolvlm_on_the_cpu_kernels_gives_the_greedy_tokens_of_transformers(cpu):
    folder = rig.hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tile = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"
    prompt = tokenizer.encode(f"<|im_start|>User:{tile}What is this?<end_of_utterance>\nAssistant:")
    answer = tokenizer.encode(" A red circle.<end_of_utterance>")
    token_ids = prompt + answer[:-1]
    offsets = torch.arange(512) - 256
    pixels = torch.full((1, 3, 512, 512), 255, dtype=torch.uint8)
    pixels[0, 1:, offsets**2 + offsets[:, None] ** 2 < 154**2] = 0

    positions = [index for index, token in enumerate(token_ids) if token == tokenizer.convert_tokens_to_ids("<image>")]
    image = Image(b"", positions, {"pixel_values": as_array(pixels)})
    ours = logits_with(load(folder, cpu, max_model_len=128), image, token_ids, chunk=48)[-len(answer) :]
    reference = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = reference(torch.tensor([token_ids]), pixel_values=pixels[None] / 127.5 - 1).logits[0, -len(answer) :]
    assert ours.argmax(-1).tolist() == expected.argmax(-1).tolist()
    assert "circle" in tokenizer.decode(ours.argmax(-1))
    assert (ours.log_softmax(-1).amax(-1) - expected.log_softmax(-1).amax(-1)).abs().mean() < 0.03
