import base64
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tailrace.ipc.settings import Settings
from tailrace.workers.images.idefics3 import Idefics3
from tailrace.workers.images.pictures import cut_tiles, open_url
from tailrace.workers.images.reader import find_processor, image_reader
from tailrace.workers.text.tokenizer import Tokenizer


def load_images(folder, **settings):
    return image_reader(folder, Settings(model=folder, **settings))


@pytest.fixture(scope="module")
def folder():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns="onnx/*")


@pytest.fixture(scope="module")
def encode(folder):
    return Tokenizer(folder).encode


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def url_of(picture, kind="PNG", cut=None, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()[:cut]).decode()}"


def assert_as_transformers(folder, encode, pictures):
    text = "User:" + "<image>\nand" * len(pictures) + " what?"
    prompt = load_images(folder).from_chat(text, [url_of(picture) for picture in pictures], encode, 8192)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder), 64
    )
    expected = processor(text=text, images=pictures, return_tensors="np")
    assert list(prompt.token_ids) == expected["input_ids"][0].tolist()
    positions = np.flatnonzero(expected["input_ids"][0] == processor.image_token_id).tolist()
    assert [position for image in prompt.images for position in image.positions] == positions
    arrays = [image.arrays["pixel_values"] for image in prompt.images]
    assert [len(image.positions) for image in prompt.images] == [64 * array.shape[0] for array in arrays]
    tiles = np.concatenate([np.frombuffer(array.data, np.uint8).reshape(array.shape) for array in arrays])
    assert np.array_equal(tiles, np.rint((expected["pixel_values"][0] + 1) * 127.5))


def test_pictures_become_the_tokens_and_pixels_of_transformers(folder, encode):
    assert_as_transformers(folder, encode, [noise(301, 97), noise(20, 333, "RGBA")])


@pytest.mark.parametrize(
    "changes", [{"do_image_splitting": False}, {"do_resize": False}, {"size": {"longest_edge": 700}, "resample": 3}]
)
def test_the_settings_of_the_processor_are_honoured(folder, encode, tmp_path, changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_as_transformers(str(tmp_path), encode, [noise(600, 90, "L"), noise(40, 50).convert("P")])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(width=st.integers(1, 9000), height=st.integers(1, 9000))
def test_any_size_gives_the_grid_of_transformers(folder, width, height):
    tiling = find_processor(folder)
    processor = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    count, rows, columns = processor.get_number_of_image_patches(height, width)
    assert tiling.cells(*tiling.resized(width, height)) == (columns, rows)
    assert tiling.count_tokens(width, height) == 64 * count <= 64 * tiling.max_tiles


def test_the_digest_follows_the_upright_pixels_and_not_the_file(folder, encode):
    picture, exif = noise(200, 20), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    sideways = url_of(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)
    urls = [url_of(picture), url_of(picture, "BMP"), sideways, url_of(picture, "JPEG")]
    first, *same, lossy = load_images(folder).from_chat("<image>" * 4, urls, encode, 8192).images
    assert [image.digest for image in same] == [first.digest] * 2
    assert lossy.digest != first.digest


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://example.invalid/cat.png", "does not fetch"),
        ("file:///cat.png", "does not fetch"),
        ("", "does not fetch"),
        ("data:image/png,plain", "must be base64"),
        ("data:image/png;base64,!é!", "not valid base64"),
        ("data:image/png;base64,", "none of the formats"),
        (url_of(noise(8, 8), "EPS"), "none of the formats"),
        (url_of(noise(40, 40), cut=2000), "damaged"),
        # Cut short as well, so only a check ahead of decoding can name the size.
        (url_of(noise(400, 300), cut=100), "400 x 300 pixels; the limit is 100000"),
        (url_of(noise(70000, 1), cut=100), "65535 a side"),
    ],
    ids=range(10),
)
def test_a_bad_url_is_refused(folder, encode, url, cause):
    with pytest.raises(ValueError, match=cause):
        load_images(folder, max_image_pixels=100_000).from_chat("<image>", [url], encode, 8192)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    kind=st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]),
    place=st.integers(0, 200),
    byte=st.integers(0, 255),
)
def test_a_damaged_file_gives_tiles_or_a_value_error(kind, place, byte):
    header, payload = url_of(noise(9, 7), kind).split(",")
    contents = bytearray(base64.b64decode(payload))
    contents[place % len(contents)] = byte
    try:
        picture = open_url(f"{header},{base64.b64encode(contents).decode()}", 10_000)
        tiling = {"size": {"longest_edge": 16}, "do_image_splitting": False}
        _, pixels = cut_tiles(picture, Idefics3({"vision_config": {"image_size": 8, "patch_size": 4}}, tiling))
    except ValueError as error:
        assert "an image" in str(error)
    else:
        assert len(pixels.data) == 3 * 8 * 8


def test_images_must_match_their_placeholders_and_fit_the_context(folder, encode):
    reader, url = load_images(folder), url_of(noise(8, 8))
    with pytest.raises(ValueError, match="2 <image> placeholders for 1 images"):
        reader.from_chat("<image><image>", [url], encode, 8192)
    with pytest.raises(ValueError, match="take 8704 tokens or more; the context holds 8192"):
        reader.from_chat("<image>" * 8, [url] * 8, encode, 8192)
    assert reader.from_chat("no picture", [], encode, 8192).token_ids == encode("no picture")


def test_a_text_model_has_no_reader(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="this model takes no images"):
        load_images(str(tmp_path))


WITHOUT_PILLOW = """
import sys
sys.modules["PIL"] = sys.modules["numpy"] = sys.modules["torch"] = None
from tailrace.workers.images.reader import ImageReader, find_processor
try:
    ImageReader(find_processor(sys.argv[1]), 1).from_chat("<image>", ["data:"], list, 8192)
except ValueError as error:
    print(error)
"""


def test_without_pillow_the_error_names_the_extra(folder):
    assert "`images` extra" in subprocess.check_output([sys.executable, "-c", WITHOUT_PILLOW, folder], text=True)
