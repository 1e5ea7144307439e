"""How Idefics3 (SmolVLM) cuts a picture into square tiles, and how it spells them in a prompt.

The roundings are those of transformers' processor: a pixel's difference in size changes every pixel of the result.
"""

import math
from dataclasses import dataclass

from tailrace.ipc.checkpoint import image_processor_config, read_json

IMAGE_TOKEN = "<image>"
BOUNDARY_TOKEN = "<fake_token_around_image>"
LONGEST_EDGE = 4096


@dataclass(frozen=True, slots=True)
class Tiling:
    image_token_id: int
    tile_size: int
    tokens_per_tile: int
    longest_edge: int
    resizes: bool  # to the longest edge, before all else
    splits: bool
    resample: int  # a Pillow filter

    @property
    def max_tiles(self) -> int:
        """Of one image: the most that the processor makes."""
        return math.ceil(self.longest_edge / self.tile_size) ** 2 + 1

    def resized(self, width: int, height: int) -> tuple[int, int]:
        if not self.resizes and max(width, height) <= self.longest_edge:
            return width, height
        short = _short_side(width, height, self.longest_edge)
        short = max(1, short + short % 2)
        return (self.longest_edge, short) if width >= height else (short, self.longest_edge)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The (columns, rows) that a resized picture is stretched over."""
        if not self.splits:
            return 1, 1
        long = math.ceil(max(width, height) / self.tile_size)
        short = max(1, math.ceil(_short_side(width, height, long * self.tile_size) / self.tile_size))
        return (long, short) if width >= height else (short, long)

    def count_tiles(self, width: int, height: int) -> int:
        cells = math.prod(self.grid(*self.resized(width, height)))
        return cells + 1 if cells > 1 else 1

    def markup(self, columns: int, rows: int) -> str:
        """The cells, if there are several, and then one tile of the whole picture."""
        tile = IMAGE_TOKEN * self.tokens_per_tile
        lines = [
            "".join(f"{BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        cells = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        return f"{cells}{BOUNDARY_TOKEN}<global-img>{tile}{BOUNDARY_TOKEN}"


def _short_side(width: int, height: int, long_side: int) -> int:
    aspect = width / height
    return int(long_side / aspect if width >= height else long_side * aspect)


def read_tiling(folder: str) -> Tiling | None:
    """None for a model that takes no images. The defaults are transformers'."""
    config = read_json(folder, "config.json")
    if config.get("model_type") != "idefics3":
        return None
    settings = image_processor_config(folder)
    vision = config.get("vision_config") or {}
    tile_size = vision.get("image_size", 224)
    if (cut := settings.get("max_image_size", {}).get("longest_edge", tile_size)) != tile_size:
        raise ValueError(f"the image processor cuts tiles of {cut} pixels, but the vision tower takes {tile_size}")
    return Tiling(
        image_token_id=config.get("image_token_id", 128257),
        tile_size=tile_size,
        tokens_per_tile=(tile_size // vision.get("patch_size", 32) // config.get("scale_factor", 2)) ** 2,
        longest_edge=min(settings.get("size", {}).get("longest_edge", 4 * 364), LONGEST_EDGE),
        resizes=settings.get("do_resize", True),
        splits=settings.get("do_image_splitting", True),
        resample=settings.get("resample", 1),
    )
