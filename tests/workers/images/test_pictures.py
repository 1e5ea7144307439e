"""Files that differ only in how they store a picture give the model the same pixels."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tailrace.workers.images.pictures import FORMATS, cut_tiles, open_url

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def pixels(values, kind="PNG", spell=base64.b64encode, **options):
    Image.fromarray(values).save(file := io.BytesIO(), kind, **options)
    picture = open_url(f"data:image/png;base64,{spell(file.getvalue()).decode()}", 10_000)
    return cut_tiles(picture, SimpleNamespace(cut=lambda whole: ("", [whole.copy()])))[1].data


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (RAMP.astype("<u2") * 257, "PNG"),
        ((RAMP.astype("<u2") * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.int32) * 257, "TIFF"),
        (RAMP.astype(np.int32) << 23, "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (RAMP, "TIFF"),
    ],
    ids=range(7),
)
def test_deep_grey_is_the_picture_that_8_bits_give(values, kind):
    assert pixels(values, kind) == pixels(RAMP)


def test_a_transparent_grey_is_white_at_either_depth():
    assert pixels(RAMP.astype("<u2") * 257, transparency=5 * 257) == pixels(RAMP, transparency=5) != pixels(RAMP)


def test_a_small_tiff_with_vast_tiles_is_refused_before_it_is_decoded():
    def as_tile_sides(data):  # Pillow writes no tiles, so two private tags are renumbered
        return base64.b64encode(data.replace(b"\xe8\xfd", b"\x42\x01").replace(b"\xe9\xfd", b"\x43\x01"))

    with pytest.raises(ValueError, match="32768 x 32768 pixels"):
        pixels(RAMP, "TIFF", as_tile_sides, tiffinfo={0xFDE8: 2**15, 0xFDE9: 2**15})


def test_base64_may_have_the_url_alphabet_and_no_padding():
    assert pixels(RAMP, "BMP", lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")) == pixels(RAMP)


@pytest.mark.skipif("AVIF" not in FORMATS, reason="this build of Pillow lacks AVIF")
def test_avif_is_read():
    assert np.allclose(list(pixels(RAMP, "AVIF", quality=100)), list(pixels(RAMP)), atol=3)
