"""Gemma 3 squeezes every picture into one square. Gemma 4 keeps its shape, and scales it to a budget of tokens."""

import math
from typing import TYPE_CHECKING, Any

from tailrace.ipc.checkpoint import text_config
from tailrace.ipc.generation import Array
from tailrace.workers.images.processor import PIXELS, OneTile

if TYPE_CHECKING:
    from tailrace.workers.images.view import View

POSITIONS = ("image_position_ids", "pixel_position_ids")  # transformers' name, and that of vLLM and SMG


class Gemma3(OneTile):
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    markup = "\n\n<start_of_image>{}<end_of_image>\n\n"
    attends_both_ways = True

    def __init__(self, config: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__(settings, resample=2)
        self.image_token_id = config.get("image_token_index", config.get("image_token_id", 262144))
        self._side = (config.get("vision_config") or {}).get("image_size", 224)
        self._num_tokens: int = config.get("mm_tokens_per_image", 256)

    def fit(self, width: int, height: int) -> tuple[int, int]:
        return self._side, self._side

    def count_pixels(self, width: int, height: int) -> int:
        return int(self._side**2)

    def count_embeddings(self, tiles: int, height: int, width: int) -> int:
        if (width, height) != (self._side, self._side):
            raise ValueError(f"an image has {width} x {height} pixels, but the tower takes {self._side} a side")
        return tiles * self._num_tokens

    def read_tensors(self, tensors: dict[str, "View"]) -> dict[str, Array]:
        pixels = tensors[PIXELS]
        return {PIXELS: pixels.holding(pixels.of_shape(PIXELS, 3, self._side, self._side)[None]).array()}


class Gemma4(OneTile):
    placeholder = image_token = "<|image|>"
    markup = "<|image>{}<image|>"

    def __init__(self, config: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__(settings, resample=3)
        vision, is_unified = config.get("vision_config") or {}, config["model_type"] == "gemma4_unified"
        self.image_token_id = config.get("image_token_id", 258880)
        default = "vision" if is_unified else None
        self.attends_both_ways = text_config(config).get("use_bidirectional_attention", default) == "vision"
        self.token_side = vision.get("patch_size", 16) * vision.get("pooling_kernel_size", 3)
        self._patch_size = self.token_side if is_unified else vision.get("patch_size", 16)
        self._max_tokens: int = settings.get("max_soft_tokens", 280)

    def fit(self, width: int, height: int) -> tuple[int, int]:
        side = self.token_side
        scale = math.sqrt(self._max_tokens * side**2 / (width * height))
        columns, rows = (math.floor(scale * length / side) for length in (width, height))
        if not rows:
            columns, rows = min(width // height, self._max_tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, self._max_tokens)
        return columns * side, rows * side

    def count_embeddings(self, tiles: int, height: int, width: int) -> int:
        if (count := super().count_embeddings(tiles, height, width)) > self._max_tokens:
            raise ValueError(f"an image takes {count} tokens, but this model's max_soft_tokens is {self._max_tokens}")
        return count

    def read_tensors(self, tensors: dict[str, "View"]) -> dict[str, Array]:
        """Patches come row by row, each with its column and its row, and then padding at (-1, -1)."""
        name, patch = next((name for name in POSITIONS if name in tensors), None), self._patch_size
        if name is None:
            raise ValueError(f"the image inputs have no {POSITIONS[0]}")
        length, pixels = tensors[name].integers(name).size // 2, tensors[PIXELS]
        positions, patches = tensors[name].of_shape(name, length, 2), pixels.of_shape(PIXELS, length, 3 * patch**2)
        columns, rows = (last + 1 for last in positions.max(axis=0).tolist())
        count = columns * rows if min(columns, rows) > 0 else 0
        if not 0 < count <= length or positions.tolist() != _row_by_row(columns, rows) + [[-1, -1]] * (length - count):
            raise ValueError(f"an image's {name} must go through a rectangle row by row, and then be -1")
        picture = patches[:count].reshape(rows, columns, patch, patch, 3).transpose(4, 0, 2, 1, 3)
        return {PIXELS: pixels.holding(picture.reshape(1, 3, rows * patch, columns * patch)).array()}


def _row_by_row(columns: int, rows: int) -> list[list[int]]:
    return [[column, row] for row in range(rows) for column in range(columns)]
