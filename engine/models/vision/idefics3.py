"""Idefics3 (SmolVLM): square tiles, of which a mask may hide the padding."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from tailrace.engine.layers import Loader
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.modules import load_module, read_config
from tailrace.engine.models.vision.tower import PIXEL_DTYPES, Tower, view
from tailrace.ipc.generation import Image

MASK = "pixel_attention_mask"
MASK_DTYPES = PIXEL_DTYPES | {"int64": torch.int64, "uint32": torch.uint32}


class Idefics3Tower(Tower):
    def __init__(self, raw: dict[str, Any], loader: Loader, decoder: Decoder) -> None:
        super().__init__(loader, decoder.hidden_size, {})
        config = read_config(raw)
        vision = config.vision_config
        self._encoder = load_module(lambda: Idefics3VisionTransformer(vision), loader, "vision_model")
        self._connector = load_module(lambda: Idefics3Connector(config), loader, "connector")
        self._side, self._patch_size = vision.image_size, vision.patch_size
        self._num_tokens: int = (vision.image_size // vision.patch_size // config.scale_factor) ** 2

    def count_tokens(self, height: int, width: int) -> int:
        return self._num_tokens if height == width == self._side else 0

    def read_extras(self, image: Image, tiles: Tensor) -> list[Tensor]:
        shape = [len(tiles), self._side, self._side]
        masks = view(image.arrays, MASK, MASK_DTYPES) if MASK in image.arrays else torch.ones(()).expand(shape)
        if list(masks.shape) != shape:
            raise ValueError(f"{MASK} has shape {list(masks.shape)}, but the image's pixels need {shape}")
        return [masks]

    def embed_tile(self, pixels: Tensor, *extras: Tensor) -> Tensor:
        size, mask = self._patch_size, extras[0].bool().to(pixels.device)
        patches = mask.unfold(0, size, size).unfold(1, size, size).flatten(2).any(-1)
        features = self._encoder(pixels[None], patch_attention_mask=patches[None])
        rows: Tensor = self._connector(features.last_hidden_state)[0]
        return rows


load = Idefics3Tower
