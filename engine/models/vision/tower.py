"""From an image's pixels to the rows that replace its tokens' embeddings.

Every rank holds the whole tower, and they take an image's tiles in turn. A tile is always embedded by itself, so its
bits depend neither on the other tiles nor on the number of ranks.
"""

import math
import warnings
from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace.engine.layers import Loader
from tailrace.engine.layers.mrope import Mrope
from tailrace.ipc.checkpoint import image_processor_config
from tailrace.ipc.generation import Array, Image

PIXELS = "pixel_values"
PIXEL_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "uint8": torch.uint8}


class Tower(ABC):
    """`defaults` are those of the family's image processor in transformers, and `width` that of `Model.embed`."""

    mrope: Mrope | None = None  # if the decoder gives an image's tokens positions in a grid
    max_stretch = 0  # the most tokens that an image has, if they may attend both ways

    def __init__(self, loader: Loader, width: int, defaults: dict[str, Any]) -> None:
        self.backend, self.group, self._width = loader.backend, loader.group, width
        given = {key: value for key, value in image_processor_config(loader.folder).items() if value is not None}
        self._levels = _levels(defaults | given).to(loader.backend.device)

    def split(self, image: Image) -> list[Image]:
        """A tile for each rank. A wrong image stays whole, for `embed` to refuse."""
        count, size = _count_tiles(image), self.group.size
        tokens, spare = divmod(len(image.positions), count)
        if count <= size or spare or any(array.shape[:1] != [count] for array in image.arrays.values()):
            return [image]
        parts = []
        for first in range(0, count, size):
            end = min(first + size, count)
            arrays = {name: _rows(array, first, end) for name, array in image.arrays.items()}
            parts.append(replace(image, positions=image.positions[first * tokens : end * tokens], arrays=arrays))
        return parts

    def embed(self, image: Image) -> Tensor:
        """Pixels of a floating type are normalized already; uint8 pixels are normalized here."""
        backend, group, tiles = self.backend, self.group, view(image.arrays, PIXELS, PIXEL_DTYPES)
        if tiles.ndim != 4 or tiles.shape[1] != 3 or not (tokens := self.count_tokens(*tiles.shape[2:])):
            raise ValueError(f"{PIXELS} has shape {list(tiles.shape)}, which this tower does not take")
        if len(tiles) * tokens != (count := len(image.positions)):
            raise ValueError(
                f"{PIXELS} has shape {list(tiles.shape)}, and {tokens} positions a tile, not {count} in all"
            )
        extras = self.read_extras(image, tiles)
        rows = torch.zeros(len(tiles), tokens, self._width, dtype=backend.dtype, device=backend.device)
        for index in range(group.rank, len(tiles), group.size):
            pixels = tiles[index].to(backend.device)
            if pixels.dtype == torch.uint8:
                pixels = self._levels.gather(1, pixels.flatten(1).long()).view_as(pixels)
            rows[index] = self.embed_tile(pixels.to(backend.dtype), *(extra[index] for extra in extras))
        rows = rows.flatten(0, 1)
        return rows.copy_(group.all_reduce(rows))

    @abstractmethod
    def count_tokens(self, height: int, width: int) -> int:
        """Of a tile of this size, or 0 if the tower does not take it."""

    def read_extras(self, image: Image, tiles: Tensor) -> list[Tensor]:
        """More arguments for `embed_tile`, by tile. Every rank reads them all, so that all refuse an image or none."""
        return []

    @abstractmethod
    def embed_tile(self, pixels: Tensor, *extras: Tensor) -> Tensor:
        """From normalized `[3, height, width]` pixels to `[tokens, width]`."""


def count_squares(height: int, width: int, side: int) -> int:
    """0 unless they cover the tile exactly."""
    return 0 if height % side or width % side else height * width // side**2


def view(arrays: dict[str, Array], name: str, dtypes: dict[str, torch.dtype]) -> Tensor:
    """The array's own bytes, not a copy."""
    if (array := arrays.get(name)) is None:
        raise ValueError(f"the image has no {name}")
    if array.dtype not in dtypes:
        raise ValueError(f"{name} is {array.dtype}, not one of {', '.join(dtypes)}")
    if len(array.data) != math.prod(array.shape) * dtypes[array.dtype].itemsize:
        raise ValueError(f"{name} has {len(array.data)} bytes, which is not {array.dtype} of shape {array.shape}")
    with warnings.catch_warnings(action="ignore"):  # torch warns that bytes are read-only; we only read them
        return torch.frombuffer(array.data, dtype=dtypes[array.dtype]).view(array.shape)


def _count_tiles(image: Image) -> int:
    pixels = image.arrays.get(PIXELS)
    return max(1, pixels.shape[0]) if pixels and pixels.shape else 1


def _levels(settings: dict[str, Any]) -> Tensor:
    """`[3, 256]`: the normalized value of each byte of each channel."""
    levels = torch.arange(256, dtype=torch.float64).expand(3, 256)
    levels = (levels * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else levels).float()
    if not settings.get("do_normalize", True):
        return levels
    mean, deviation = (torch.tensor(settings.get(key, 0.5)).view(-1, 1) for key in ("image_mean", "image_std"))
    return (levels - mean) / deviation


def _rows(array: Array, first: int, end: int) -> Array:
    count, *rest = array.shape
    data = memoryview(array.data)[len(array.data) * first // count : len(array.data) * end // count]
    return Array(array.dtype, [end - first, *rest], cast(bytes, data))
