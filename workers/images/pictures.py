"""From a `data:` URL to tiles of bytes, which the ranks normalize. Nothing is ever fetched."""

import base64
import io
import struct
from contextlib import closing
from urllib.parse import unquote_to_bytes

from tailrace.ipc.generation import Array
from tailrace.workers.images.processor import ImageProcessor

try:
    import numpy as np
    from PIL import Image, ImageOps, features
except ImportError:
    raise ValueError("images need Pillow on the server: install pillow, or Tailrace's `images` extra") from None

# Some of Pillow's other readers start programs. Only newer builds of it read AVIF.
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]
FORMATS += ["AVIF"] if "avif" in features.get_supported_modules() else []
_TIFF_TILE_SIDES = (322, 323)  # the tags TileWidth and TileLength
_FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")
MAX_SIDE = 65535  # the resampling filter's memory grows with a side, however few the pixels
# As Pillow reports it:
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError, struct.error)


def open_url(url: str, max_pixels: int) -> Image.Image:
    """Reads the header alone."""
    if url[:5].lower() != "data:":
        raise ValueError("an image must be a data: URL; the server does not fetch other URLs")
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("an image's data: URL must be base64, as in data:image/png;base64,...")
    try:
        digits = b"".join(unquote_to_bytes(payload).split())  # some clients use the URL alphabet, or leave out padding
        contents = base64.b64decode(digits.translate(_FROM_URL_ALPHABET) + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ValueError("an image's data: URL is not valid base64") from None
    try:
        picture = Image.open(io.BytesIO(contents), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"an image has too many pixels; the limit is {max_pixels}") from None
    except DAMAGE:
        raise ValueError(f"an image is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    width, height = _decoded_size(picture)
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        raise ValueError(f"an image has {width} x {height} pixels; the limit is {max_pixels}, and {MAX_SIDE} a side")
    return picture


def _decoded_size(picture: Image.Image) -> tuple[int, int]:
    """A TIFF's reader makes room for a whole tile, which the file may declare to be far larger than the picture."""
    tile = [getattr(picture, "tag_v2", {}).get(tag) for tag in _TIFF_TILE_SIDES]
    width, height = (side if isinstance(side, int) else 0 for side in tile)
    return max(width, picture.width), max(height, picture.height)


def cut_tiles(picture: Image.Image, processor: ImageProcessor) -> tuple[str, Array]:
    """The picture's spelling in the prompt, and its `[tiles, 3, height, width]` pixels. It closes the picture."""
    with closing(picture):
        markup, tiles = processor.cut(_decode(picture))
    data = b"".join(channel.tobytes() for tile in tiles for channel in tile.split())
    return markup, Array("uint8", [len(tiles), 3, tiles[0].height, tiles[0].width], data)


def _decode(picture: Image.Image) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    try:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
            picture = _to_8_bits(picture)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise ValueError(f"an image is damaged: {error}") from None


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """For deep grey, which Pillow's own conversion clips at 255, so that nearly all of it turns white."""
    values = np.asarray(picture)
    if picture.mode == "F":  # 0 to 1 by convention, though Pillow itself writes 0 to 255
        finite = np.nan_to_num(values, posinf=0).clip(0, 255)
        grey = np.rint(finite * 255 if finite.max() <= 1 else finite)
    else:
        grey = values.clip(0, None) >> (23 if values.max() > 0xFFFF else 8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey.astype(np.uint8))
