"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a picture keeps its size, to the nearest token, within a range of areas."""

import math
from typing import TYPE_CHECKING, Any

from tailrace.ipc.generation import Array
from tailrace.workers.images.processor import PIXELS, OneTile

if TYPE_CHECKING:
    from tailrace.workers.images.view import View

GRID = "image_grid_thw"
MAX_ASPECT = 200


class QwenVl(OneTile):
    placeholder = image_token = "<|image_pad|>"

    def __init__(self, config: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__(settings, resample=3)
        kind, vision, areas = config["model_type"], config.get("vision_config") or {}, settings.get("size") or {}
        self.image_token_id = config.get("image_token_id", 248056 if kind.startswith("qwen3_5") else 151655)
        self._patch_size = vision.get("patch_size", 14 if kind == "qwen2_5_vl" else 16)
        self._merge_size = vision.get("spatial_merge_size", 2)
        self._num_frames = vision.get("temporal_patch_size", 2)
        self.token_side = self._patch_size * self._merge_size
        self._min_area = settings.get("min_pixels") or areas.get("shortest_edge", 56 * 56)
        self._max_area = settings.get("max_pixels") or areas.get("longest_edge", 28 * 28 * 1280)

    def fit(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise ValueError(f"an image has {width} x {height} pixels; a side may be {MAX_ASPECT} times the other")
        side, lengths = self.token_side, (width, height)
        counts = [round(length / side) for length in lengths]
        if (area := math.prod(counts) * side**2) > self._max_area:
            shrink = math.sqrt(width * height / self._max_area)
            counts = [max(1, math.floor(length / shrink / side)) for length in lengths]
        elif area < self._min_area:
            grow = math.sqrt(self._min_area / (width * height))
            counts = [math.ceil(length * grow / side) for length in lengths]
        return counts[0] * side, counts[1] * side

    def grid(self, height: int, width: int) -> tuple[int, int]:
        return height // self.token_side, width // self.token_side

    def read_tensors(self, tensors: dict[str, "View"]) -> dict[str, Array]:
        """The patches of one token follow each other, and each holds the picture once for every frame."""
        patch, merge, frames = self._patch_size, self._merge_size, self._num_frames
        if GRID not in tensors:
            raise ValueError(f"the image inputs have no {GRID}")
        grid, pixels = tensors[GRID].integers(GRID).ravel().tolist(), tensors[PIXELS]
        if len(grid) != 3 or grid[0] != 1 or min(grid) < 1 or grid[1] % merge or grid[2] % merge:
            raise ValueError(f"an image's {GRID} must be 1 and two multiples of {merge}")
        _, rows, columns = grid
        patches = pixels.of_shape(PIXELS, rows * columns, 3 * frames * patch**2)
        patches = patches.reshape(rows // merge, columns // merge, merge, merge, 3, frames, patch, patch)
        pictures = patches.transpose(5, 4, 0, 2, 6, 1, 3, 7).reshape(frames, 3, rows * patch, columns * patch)
        if (pictures[1:] != pictures[0]).any():
            raise ValueError(f"the frames in an image's {PIXELS} differ, and video is not supported")
        return {PIXELS: pixels.holding(pictures[:1]).array()}
