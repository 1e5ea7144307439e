"""Checks on tensors that a gateway preprocessed. What passes here cannot fail, or turn to NaN, on a rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.ipc.generation import Array
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.tiling import Tiling

PIXELS, MASK = "pixel_values", "pixel_attention_mask"
# numpy has no bfloat16, so its bits travel as integers.
STORAGE = {"float32": "<f4", "bfloat16": "<u2", "float16": "<f2", "uint8": "u1", "int64": "<i8", "uint32": "<u4"}
PIXEL_DTYPES = ("float32", "bfloat16", "float16", "uint8")
MAX_AXES = 8
MAX_MAGNITUDE = 1000  # normalized pixels are a few units at most


@dataclass(frozen=True, slots=True)
class View:
    """Part of an array, with no bytes copied."""

    source: Array
    stored: NDArray[Any]

    def numbers(self, index: int) -> NDArray[Any]:
        part: NDArray[Any] = self.stored[index]
        return (part.astype(np.uint32) << 16).view(np.float32) if self.source.dtype == "bfloat16" else part

    def array(self) -> Array:
        data = self.source.data if self.stored.nbytes == len(self.source.data) else self.stored.tobytes()
        return Array(self.source.dtype, list(self.stored.shape), data)


def check_images(
    token_ids: list[int], inputs: Preprocessed, tiling: Tiling
) -> Iterator[tuple[list[int], dict[str, Array]]]:
    """Each image's positions and arrays. Tensors that the tower does not take are checked, then dropped."""
    views = {name: _view(name, array) for name, array in inputs.tensors.items()}
    if PIXELS not in views:
        raise ValueError(f"the image inputs have no {PIXELS}")
    if not inputs.placeholders:
        raise ValueError(f"there are {PIXELS} but no placeholders")
    if both := set(inputs.batched_keys) & set(inputs.flat_keys):
        raise ValueError(f"{min(both)} is among both the batched and the flat keys")
    if absent := {*inputs.batched_keys, *inputs.flat_keys, *inputs.flat_keys.values()} - set(views):
        raise ValueError(f"{min(absent)} is named as a key, but there is no such tensor")
    positions = _positions(token_ids, inputs)
    shares = {name: _share_out(name, views, inputs) for name in views}
    for index, own in enumerate(positions):
        arrays = _check_image(shares[PIXELS][index], shares[MASK][index] if MASK in shares else None, tiling)
        if len(own) != (needed := arrays[PIXELS].shape[0] * tiling.tokens_per_tile):
            raise ValueError(f"placeholder {index} has {len(own)} positions, but its image gives {needed} embeddings")
        yield own, arrays


def _view(name: str, array: Array) -> View:
    if array.dtype not in STORAGE:
        raise ValueError(f"{name} has dtype {array.dtype!r}, not one of {', '.join(STORAGE)}")
    if len(array.shape) > MAX_AXES or min(array.shape, default=1) < 1:
        raise ValueError(f"{name} has an empty axis, or more than {MAX_AXES} axes")
    if len(array.data) != (needed := math.prod(array.shape) * np.dtype(STORAGE[array.dtype]).itemsize):
        raise ValueError(f"{name} has {len(array.data)} bytes, but {array.dtype} of shape {array.shape} has {needed}")
    return View(array, np.frombuffer(array.data, STORAGE[array.dtype]).reshape(array.shape))


def _positions(token_ids: list[int], inputs: Preprocessed) -> list[list[int]]:
    takes = np.full(len(token_ids), True) if inputs.im_token_id is None else np.array(token_ids) == inputs.im_token_id
    positions, end = [], 0
    for index, (offset, length) in enumerate(inputs.placeholders):
        if offset < 0 or length < 1 or offset + length > len(token_ids):
            raise ValueError(f"placeholder {index} is empty, or outside the prompt's {len(token_ids)} tokens")
        if offset < end:
            raise ValueError(f"placeholder {index} starts before the end of the one before it")
        end = offset + length
        positions.append((np.flatnonzero(takes[offset:end]) + offset).tolist())
    return positions


def _share_out(name: str, views: dict[str, View], inputs: Preprocessed) -> list[View]:
    whole, count = views[name], len(inputs.placeholders)
    length = len(whole.stored) if whole.stored.ndim else 0
    if name in inputs.batched_keys:
        if length != count:
            raise ValueError(f"{name} is batched over {length} images, but there are {count} placeholders")
        return [View(whole.source, part) for part in whole.stored]
    if name not in inputs.flat_keys:
        return [whole] * count
    sizes_name = inputs.flat_keys[name]
    if views[sizes_name].source.dtype not in ("int64", "uint32", "uint8"):
        raise ValueError(f"{sizes_name} holds sizes, so it must have an integer dtype")
    sizes = views[sizes_name].stored.ravel()
    if len(sizes) != count or sizes.min() < 0 or sum(sizes.tolist()) != length or not length:
        raise ValueError(f"{sizes_name} must hold {count} sizes that add up to the {length} rows of {name}")
    return [View(whole.source, part) for part in np.split(whole.stored, sizes.cumsum()[:-1].tolist())]


def _check_image(pixels: View, mask: View | None, tiling: Tiling) -> dict[str, Array]:
    size = tiling.tile_size
    if pixels.source.dtype not in PIXEL_DTYPES:
        raise ValueError(f"{PIXELS} has dtype {pixels.source.dtype}, not one of {', '.join(PIXEL_DTYPES)}")
    pixels = _as_tiles(PIXELS, pixels, (3, size, size))
    real = _real_tiles(pixels)
    if not 1 <= len(real) <= tiling.max_tiles:
        raise ValueError(f"an image has {len(real)} tiles that are not padding; it may have 1 to {tiling.max_tiles}")
    arrays = {PIXELS: (pixels if len(real) == len(pixels.stored) else View(pixels.source, pixels.stored[real])).array()}
    if mask is not None:
        mask = _as_tiles(MASK, mask, (size, size))
        if len(mask.stored) != len(pixels.stored):
            raise ValueError(f"{MASK} has {len(mask.stored)} tiles, but {PIXELS} has {len(pixels.stored)}")
        visible = np.stack([mask.numbers(index) != 0 for index in real])
        if not visible[:, 0, 0].all():
            raise ValueError(f"{MASK} hides the first pixel of a tile; padding belongs on the right and at the bottom")
        if not visible.all():
            arrays[MASK] = Array("uint8", list(visible.shape), visible.tobytes())
    return arrays


def _as_tiles(name: str, view: View, tile: tuple[int, ...]) -> View:
    """One image's share may lack the axis of tiles, or keep a batch axis of 1 ahead of it."""
    shape = view.stored.shape
    if shape[-len(tile) :] != tile or shape[: -len(tile) - 1] not in ((), (1,)):
        raise ValueError(f"an image's {name} has shape {list(shape)}, not [tiles, {', '.join(map(str, tile))}]")
    return View(view.source, view.stored.reshape(-1, *tile))


def _real_tiles(pixels: View) -> list[int]:
    """The processor pads a batch with floating tiles of zeros. A tile of zero bytes is a black one."""
    if pixels.source.dtype == "uint8":
        return list(range(len(pixels.stored)))
    magnitudes = [np.abs(pixels.numbers(index)).max() for index in range(len(pixels.stored))]
    if not all(magnitude <= MAX_MAGNITUDE for magnitude in magnitudes):
        raise ValueError(f"{PIXELS} holds NaN or values beyond {MAX_MAGNITUDE}: floating pixels must be normalized")
    return [index for index, magnitude in enumerate(magnitudes) if magnitude > 0]
