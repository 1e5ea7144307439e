"""Gemma 4: a picture of any shape, in patches that know their column and row."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

from tailrace.engine.layers import Loader
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.modules import load_module, read_config
from tailrace.engine.models.vision.tower import Tower, count_squares
from tailrace.ipc.checkpoint import image_processor_config


class PatchTower(Tower):
    """What Gemma 4 with an encoder and the unified one, which has none, have in common."""

    def __init__(self, config: Any, loader: Loader, decoder: Decoder, patch_size: int) -> None:
        # Where each layer has embeddings of its own, an image's tokens get those of the padding token.
        with torch.inference_mode():
            padding = decoder.embed(torch.tensor([config.text_config.pad_token_id or 0], device=loader.backend.device))
        super().__init__(loader, padding.shape[1], {"do_normalize": False, "image_mean": 0.0, "image_std": 1.0})
        self._per_layer, self._patch_size = padding[:, decoder.hidden_size :], patch_size
        self._token_side = config.vision_config.patch_size * config.vision_config.pooling_kernel_size
        self.max_stretch = image_processor_config(loader.folder).get("max_soft_tokens") or 280

    def count_tokens(self, height: int, width: int) -> int:
        return count_squares(height, width, self._token_side)

    def embed_tile(self, pixels: Tensor, *extras: Tensor) -> Tensor:
        size = self._patch_size
        patches = pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 3, 4, 0)
        cells = torch.cartesian_prod(*(torch.arange(count, device=pixels.device) for count in patches.shape[:2]))
        rows = self.encode(patches.reshape(1, len(cells), -1), cells.flip(1)[None]).flatten(0, -2)
        return torch.cat([rows, self._per_layer.expand(len(rows), -1)], dim=1)

    @abstractmethod
    def encode(self, patches: Tensor, positions: Tensor) -> Tensor:
        """From `[1, patches, pixels]` and each patch's `(column, row)`."""


class Gemma4Tower(PatchTower):
    def __init__(self, raw: dict[str, Any], loader: Loader, decoder: Decoder) -> None:
        config = read_config(raw)
        vision, text = config.vision_config, config.text_config
        super().__init__(config, loader, decoder, vision.patch_size)
        self._encoder = load_module(lambda: Gemma4VisionModel(vision), loader, "vision_tower")
        self._projector = load_module(lambda: Gemma4MultimodalEmbedder(vision, text), loader, "embed_vision")

    def encode(self, patches: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self._projector(self._encoder(patches, positions).last_hidden_state)
        return rows


load = Gemma4Tower
