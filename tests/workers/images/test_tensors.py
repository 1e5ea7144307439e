import numpy as np
import pytest
from msgspec.structs import replace

from tailrace.ipc.generation import Array
from tailrace.workers.images.idefics3 import Idefics3
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.reader import ImageReader

IMAGE = 9
PROCESSOR = Idefics3({"vision_config": {"image_size": 4}}, {"size": {"longest_edge": 8}})
PROCESSOR._tokens_per_tile = 2
READER = ImageReader(PROCESSOR, max_pixels=0)
TILES = np.arange(1, 3 * 48 + 1, dtype=np.float32).reshape(3, 3, 4, 4)
TOKEN_IDS = [1, IMAGE, IMAGE, 2, IMAGE, IMAGE, 3, 4, IMAGE, IMAGE, 5]  # an image of two tiles, then one of one


def array(values, dtype=None):
    values = np.asarray(values)
    if dtype == "bfloat16":
        return Array(dtype, list(values.shape), (values.view(np.uint32) >> 16).astype(np.uint16).tobytes())
    values = values.astype(dtype or values.dtype)
    return Array(values.dtype.name, list(values.shape), values.tobytes())


def flat(pixels=None, sizes=None, **more):
    tensors = {"pixel_values": pixels or array(TILES), "num_patches": sizes or array([2, 1]), **more}
    flat_keys = dict.fromkeys({"pixel_values", *more}, "num_patches")
    return Preprocessed(tensors=tensors, placeholders=[(0, 7), (7, 4)], im_token_id=IMAGE, flat_keys=flat_keys)


def images_of(inputs):
    return READER.from_tensors(TOKEN_IDS, inputs).images


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "uint8"])
def test_flat_tensors_are_split_by_their_sizes(dtype):
    first, second = images_of(flat(array(TILES, dtype), array([2, 1], "uint32")))
    assert (first.positions, first.arrays) == ([1, 2, 4, 5], {"pixel_values": array(TILES[:2], dtype)})
    assert (second.positions, second.arrays) == ([8, 9], {"pixel_values": array(TILES[2:], dtype)})
    assert first.digest != second.digest


def test_batched_tensors_lose_their_padding_and_give_the_same_images():
    padded = np.concatenate([TILES, np.zeros_like(TILES[:1])]).reshape(2, 2, 3, 4, 4)
    tensors = {"pixel_values": array(padded), "pixel_attention_mask": array(padded[:, :, 0] != 0, "int64")}
    assert images_of(replace(flat(), tensors=tensors, flat_keys={}, batched_keys=list(tensors))) == images_of(flat())


def test_a_shared_tensor_goes_uncopied_to_every_image_and_without_an_id_whole_ranges_count():
    pixels = array(TILES[:1])
    images = images_of(Preprocessed(tensors={"pixel_values": pixels}, placeholders=[(0, 2), (6, 2)]))
    assert [image.positions for image in images] == [[0, 1], [6, 7]]
    assert all(image.arrays["pixel_values"].data is pixels.data for image in images)


def test_black_bytes_are_not_padding():
    assert [len(image.positions) for image in images_of(flat(array(TILES * 0, "uint8")))] == [4, 2]


def test_a_mask_that_hides_pixels_is_kept_and_changes_the_digest():
    mask = np.ones((3, 4, 4), np.float32)
    mask[2, 2:] = 0
    first, second = images_of(flat(pixel_attention_mask=array(mask, "bfloat16")))
    assert first == images_of(flat())[0]
    assert second.arrays["pixel_attention_mask"] == array(mask[2:], "uint8")
    assert second.digest != images_of(flat())[1].digest


BAD = {
    "dtype 'float64'": flat(array(TILES, "float64")),
    "dtype int64": flat(array(TILES, "int64")),
    "has 3 bytes": flat(Array("uint8", [3, 3, 4, 4], b"abc")),
    "empty axis": flat(Array("uint8", [0, 3, 4, 4], b"")),
    r"shape \[2, 3, 4, 2\]": flat(array(TILES[..., :2])),
    "NaN": flat(array(TILES * np.nan, "bfloat16")),
    "beyond 1000": flat(array(TILES * 1e30)),
    "0 tiles that are not padding": flat(array(TILES * 0)),
    "it may have 1 to 5": flat(array(np.concatenate([TILES] * 3)), array([8, 1])),
    "add up to the 3 rows": flat(sizes=array([2, 2])),
    "must hold 2 sizes": flat(sizes=array([4, -1])),
    "integer dtype": flat(sizes=array([2, 1], "float32")),
    "has 4 positions, but its image gives 2": flat(sizes=array([1, 2])),
    "has 7 positions": replace(flat(), im_token_id=None),
    "has 0 positions": replace(flat(), im_token_id=2**32 - 1),
    "outside the prompt's 11 tokens": replace(flat(), placeholders=[(0, 7), (7, 5)]),
    "starts before the end": replace(flat(), placeholders=[(0, 7), (6, 4)]),
    "no placeholders": replace(flat(), placeholders=[]),
    "no pixel_values": replace(flat(), tensors={}),
    "batched over 3 images": replace(flat(), flat_keys={}, batched_keys=["pixel_values"]),
    "both the batched and the flat": replace(flat(), batched_keys=["pixel_values"]),
    "no such tensor": replace(flat(), flat_keys={"pixel_values": "nonesuch"}),
    "pixel_attention_mask has shape": flat(pixel_attention_mask=array(np.ones((3, 4, 2)), "uint8")),
    "hides the first pixel": flat(pixel_attention_mask=array(np.zeros((3, 4, 4)), "uint8")),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_tensors_are_refused(cause):
    with pytest.raises(ValueError, match=cause):
        images_of(BAD[cause])
