"""Idefics3 (SmolVLM): transformers' vision tower and connector in front of our decoder.

Every rank holds the whole tower, and they take an image's tiles in turn. A tile is always embedded by itself, so its
bits depend neither on the other tiles nor on the number of ranks.
"""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from transformers import Idefics3Config
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers import Loader
from tailrace.engine.models.model import Model
from tailrace.engine.models.packing import pack_module
from tailrace.engine.models.registry import FAMILIES
from tailrace.ipc.checkpoint import image_processor_config
from tailrace.ipc.generation import Array, Image

PIXEL_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "uint8": torch.uint8}
MASK_DTYPES = PIXEL_DTYPES | {"int64": torch.int64, "uint32": torch.uint32}


class Config(NamedTuple):
    text: dict[str, Any]  # the decoder's keys
    whole: dict[str, Any]  # for transformers, which builds the tower

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        text = {"model_type": "llama"} | (raw.get("text_config") or {"rms_norm_eps": 1e-5})
        if text["model_type"] not in FAMILIES.keys() - {"idefics3"}:
            raise ValueError(f"an idefics3 model with a {text['model_type']} decoder is not supported")
        return cls(text | {"tie_word_embeddings": raw.get("tie_word_embeddings", False)}, raw)


@dataclass(eq=False, repr=False)
class VisionModel(Model):
    """A decoder that also turns an image's tiles into embeddings."""

    decoder: Model
    tower: nn.Module
    connector: nn.Module
    tile_size: int
    patch_size: int
    tokens_per_tile: int
    levels: Tensor  # [3, 256]: the normalized value of each byte of each channel

    def __post_init__(self) -> None:
        text = self.decoder
        self.vocab_size, self.vocab_ranges, self.hidden_size = text.vocab_size, text.vocab_ranges, text.hidden_size
        self.backend, self.group = text.backend, text.group
        self.cache_specs, self.is_capturable = text.cache_specs, text.is_capturable

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.decoder.embed(token_ids)

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        return self.decoder.forward(hidden, batch, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden)

    def split_image(self, image: Image) -> list[Image]:
        """A tile for each rank. A wrong image stays whole, for `embed_image` to refuse."""
        count, spare = divmod(len(image.positions), self.tokens_per_tile)
        if spare or not count or any(array.shape[:1] != [count] for array in image.arrays.values()):
            return [image]
        parts, size = [], self.group.size
        for first in range(0, count, size):
            end = min(first + size, count)
            positions = image.positions[first * self.tokens_per_tile : end * self.tokens_per_tile]
            arrays = {name: _rows(array, first, end) for name, array in image.arrays.items()}
            parts.append(Image(image.digest, positions, arrays))
        return parts

    def embed_image(self, image: Image) -> Tensor:
        """Pixels of a floating type are normalized already; uint8 pixels are normalized here."""
        backend, group, side = self.backend, self.group, self.tile_size
        count, spare = divmod(len(image.positions), self.tokens_per_tile)
        if spare or not count:
            raise ValueError(
                f"an image takes {self.tokens_per_tile} positions a tile, not {len(image.positions)} in all"
            )
        tiles = _view(image.arrays, "pixel_values", PIXEL_DTYPES, [count, 3, side, side])
        masks = torch.ones(()).expand(count, side, side)
        if "pixel_attention_mask" in image.arrays:
            masks = _view(image.arrays, "pixel_attention_mask", MASK_DTYPES, [count, side, side])
        rows = torch.zeros(count, self.tokens_per_tile, self.hidden_size, dtype=backend.dtype, device=backend.device)
        for index in range(group.rank, count, group.size):
            rows[index] = self._embed_tile(tiles[index].to(backend.device), masks[index].bool().to(backend.device))
        rows = rows.flatten(0, 1)
        return rows.copy_(group.all_reduce(rows))

    def _embed_tile(self, pixels: Tensor, mask: Tensor) -> Tensor:
        if pixels.dtype == torch.uint8:
            pixels = self.levels.gather(1, pixels.flatten(1).long()).view_as(pixels)
        size = self.patch_size
        patches = mask.unfold(0, size, size).unfold(1, size, size).flatten(2).any(-1)
        features = self.tower(pixels[None].to(self.backend.dtype), patch_attention_mask=patches[None])
        rows: Tensor = self.connector(features.last_hidden_state)[0]
        return rows


def load(config: Config, loader: Loader) -> VisionModel:
    decoder = FAMILIES[config.text["model_type"]].load(config.text, loader.at("text_model"))
    whole = Idefics3Config.from_dict(config.whole, attn_implementation="sdpa")
    vision = whole.vision_config
    with torch.device("meta"):
        parts = nn.ModuleDict(
            {"vision_model": Idefics3VisionTransformer(vision), "connector": Idefics3Connector(whole)}
        )
    views = {name: loader.tensor(name, *shell.shape) for name, shell in parts.state_dict().items()}
    parts.eval().load_state_dict(views, assign=True)
    views.clear()
    pack_module(parts, loader.backend, lambda done, total: None)
    tokens_per_tile = (vision.image_size // vision.patch_size // whole.scale_factor) ** 2
    levels = _levels(loader.folder).to(loader.backend.device)
    tower, connector = parts.values()
    return VisionModel(decoder, tower, connector, vision.image_size, vision.patch_size, tokens_per_tile, levels)


def _levels(folder: Path) -> Tensor:
    settings = image_processor_config(folder)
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


def _view(arrays: dict[str, Array], name: str, dtypes: dict[str, torch.dtype], shape: list[int]) -> Tensor:
    """The array's own bytes, not a copy."""
    if (array := arrays.get(name)) is None:
        raise ValueError(f"the image has no {name}")
    if array.dtype not in dtypes:
        raise ValueError(f"{name} is {array.dtype}, not one of {', '.join(dtypes)}")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the image's positions need {shape}")
    if len(array.data) != math.prod(shape) * dtypes[array.dtype].itemsize:
        raise ValueError(f"{name} has {len(array.data)} bytes, which is not {array.dtype} of shape {shape}")
    with warnings.catch_warnings(action="ignore"):  # torch warns that bytes are read-only; we only read them
        return torch.frombuffer(array.data, dtype=dtypes[array.dtype]).view(shape)
