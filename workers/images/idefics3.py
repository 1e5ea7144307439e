"""Idefics3 (SmolVLM) cuts a picture into square tiles, and adds one of the whole picture."""

import math
from typing import TYPE_CHECKING, Any

from tailrace.ipc.generation import Array
from tailrace.workers.images.processor import PIXELS, ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

    from tailrace.workers.images.view import View

MASK = "pixel_attention_mask"
BOUNDARY_TOKEN = "<fake_token_around_image>"
LONGEST_EDGE = 4096


class Idefics3(ImageProcessor):
    placeholder = image_token = "<image>"

    def __init__(self, config: dict[str, Any], settings: dict[str, Any]) -> None:
        vision = config.get("vision_config") or {}
        size = vision.get("image_size", 224)
        if (cut := settings.get("max_image_size", {}).get("longest_edge", size)) != size:
            raise ValueError(f"the image processor cuts tiles of {cut} pixels, but the vision tower takes {size}")
        self.image_token_id = config.get("image_token_id", 128257)
        self._tile_size: int = size
        self._tokens_per_tile: int = (size // vision.get("patch_size", 32) // config.get("scale_factor", 2)) ** 2
        self._longest_edge: int = min(settings.get("size", {}).get("longest_edge", 4 * 364), LONGEST_EDGE)
        self._resizes = settings.get("do_resize", True)  # to the longest edge, before all else
        self._splits = settings.get("do_image_splitting", True)
        self._resample = settings.get("resample", 1)
        self.max_tiles = math.ceil(self._longest_edge / size) ** 2 + 1  # the most that the processor makes of an image

    def resized(self, width: int, height: int) -> tuple[int, int]:
        if not self._resizes and max(width, height) <= self._longest_edge:
            return width, height
        short = _short_side(width, height, self._longest_edge)
        short = max(1, short + short % 2)
        return (self._longest_edge, short) if width >= height else (short, self._longest_edge)

    def cells(self, width: int, height: int) -> tuple[int, int]:
        """The (columns, rows) that a resized picture is stretched over."""
        if not self._splits:
            return 1, 1
        long = math.ceil(max(width, height) / self._tile_size)
        short = max(1, math.ceil(_short_side(width, height, long * self._tile_size) / self._tile_size))
        return (long, short) if width >= height else (short, long)

    def count_tokens(self, width: int, height: int) -> int:
        cells = math.prod(self.cells(*self.resized(width, height)))
        return (cells + 1 if cells > 1 else 1) * self._tokens_per_tile

    def count_pixels(self, width: int, height: int) -> int:
        return self.count_tokens(width, height) // self._tokens_per_tile * self._tile_size**2

    def count_embeddings(self, tiles: int, height: int, width: int) -> int:
        return tiles * self._tokens_per_tile

    def cut(self, picture: "Picture") -> tuple[str, list["Picture"]]:
        size, tokens = self._tile_size, self.image_token * self._tokens_per_tile
        whole = picture.resize(self.resized(*picture.size), self._resample)
        columns, rows = self.cells(*whole.size)
        whole = whole.resize((columns * size, rows * size), self._resample)
        markup, tiles = "", []
        if columns * rows > 1:
            for row in range(rows):
                for column in range(columns):
                    markup += f"{BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{tokens}"
                    tiles.append(whole.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)))
                markup += "\n"
            markup += "\n"
        tiles.append(whole.resize((size, size), self._resample))
        return f"{markup}{BOUNDARY_TOKEN}<global-img>{tokens}{BOUNDARY_TOKEN}", tiles

    def read_tensors(self, tensors: dict[str, "View"]) -> dict[str, Array]:
        """The processor pads a batch with floating tiles of zeros. A tile of zero bytes is a black one."""
        pixels = _as_tiles(PIXELS, tensors[PIXELS], 3, self._tile_size, self._tile_size)
        count, is_raw = len(pixels.stored), pixels.source.dtype == "uint8"
        real = [index for index in range(count) if is_raw or pixels.holding(pixels.stored[index]).numbers().any()]
        if not 1 <= len(real) <= self.max_tiles:
            raise ValueError(f"an image has {len(real)} tiles that are not padding; it may have 1 to {self.max_tiles}")
        arrays = {PIXELS: (pixels if len(real) == count else pixels.holding(pixels.stored[real])).array()}
        if MASK in tensors:
            mask = _as_tiles(MASK, tensors[MASK], self._tile_size, self._tile_size)
            if len(mask.stored) != count:
                raise ValueError(f"{MASK} has {len(mask.stored)} tiles, but {PIXELS} has {count}")
            visible = mask.numbers()[real] != 0
            if not visible[:, 0, 0].all():
                raise ValueError(f"{MASK} hides the first pixel of a tile; padding belongs at the right and the bottom")
            if not visible.all():
                arrays[MASK] = Array("uint8", list(visible.shape), visible.tobytes())
        return arrays


def _short_side(width: int, height: int, long_side: int) -> int:
    aspect = width / height
    return int(long_side / aspect if width >= height else long_side * aspect)


def _as_tiles(name: str, view: "View", *tile: int) -> "View":
    """One image's share may lack the axis of tiles, or keep a batch axis of 1 ahead of it."""
    shape = view.stored.shape
    if shape[-len(tile) :] != tile or shape[: -len(tile) - 1] not in ((), (1,)):
        raise ValueError(f"an image's {name} has shape {list(shape)}, not [tiles, {', '.join(map(str, tile))}]")
    return view.holding(view.stored.reshape(-1, *tile))
