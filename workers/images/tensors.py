"""Checks on tensors that a gateway preprocessed. What passes here cannot fail, or turn to NaN, on a rank."""

import math
from collections.abc import Iterator

import numpy as np

from tailrace.ipc.generation import Array
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.processor import PIXELS
from tailrace.workers.images.view import View

# numpy has no bfloat16, so its bits travel as integers.
STORAGE = {"float32": "<f4", "bfloat16": "<u2", "float16": "<f2", "uint8": "u1", "int64": "<i8", "uint32": "<u4"}
PIXEL_DTYPES = ("float32", "bfloat16", "float16", "uint8")
MAX_AXES = 8
MAX_MAGNITUDE = 1000  # normalized pixels are a few units at most
_VALUES_AT_ONCE = 2**20  # so that the check makes no copy of a large tensor


def split_by_image(token_ids: list[int], inputs: Preprocessed) -> Iterator[tuple[list[int], dict[str, View]]]:
    """Each image's positions, and its share of every tensor."""
    views = {name: _view(name, array) for name, array in inputs.tensors.items()}
    if PIXELS not in views:
        raise ValueError(f"the image inputs have no {PIXELS}")
    if not inputs.placeholders:
        raise ValueError(f"there are {PIXELS} but no placeholders")
    if both := set(inputs.batched_keys) & set(inputs.flat_keys):
        raise ValueError(f"{min(both)} is among both the batched and the flat keys")
    if absent := {*inputs.batched_keys, *inputs.flat_keys, *inputs.flat_keys.values()} - set(views):
        raise ValueError(f"{min(absent)} is named as a key, but there is no such tensor")
    _check_pixels(views[PIXELS])
    shares = {name: _share_out(name, views, inputs) for name in views}
    for index, positions in enumerate(_positions(token_ids, inputs)):
        yield positions, {name: parts[index] for name, parts in shares.items()}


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
        return [whole.holding(part) for part in whole.stored]
    if name not in inputs.flat_keys:
        return [whole] * count
    sizes_name = inputs.flat_keys[name]
    sizes = views[sizes_name].integers(sizes_name).ravel()
    if len(sizes) != count or sizes.min() < 0 or sum(sizes.tolist()) != length or not length:
        raise ValueError(f"{sizes_name} must hold {count} sizes that add up to the {length} rows of {name}")
    return [whole.holding(part) for part in np.split(whole.stored, sizes.cumsum()[:-1].tolist())]


def _check_pixels(pixels: View) -> None:
    if pixels.source.dtype not in PIXEL_DTYPES:
        raise ValueError(f"{PIXELS} has dtype {pixels.source.dtype}, not one of {', '.join(PIXEL_DTYPES)}")
    values = pixels.stored.ravel()
    for start in range(0, len(values), _VALUES_AT_ONCE):
        if not np.abs(pixels.holding(values[start : start + _VALUES_AT_ONCE]).numbers()).max().item() <= MAX_MAGNITUDE:
            raise ValueError(f"{PIXELS} holds NaN or values beyond {MAX_MAGNITUDE}: floating pixels must be normalized")
