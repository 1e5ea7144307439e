"""Gemma 3: SigLIP on one square, pooled to a fixed number of tokens."""

from typing import Any

from torch import Tensor
from transformers import SiglipVisionModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from tailrace.engine.layers import Loader
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.modules import load_module, read_config
from tailrace.engine.models.vision.tower import Tower


class Gemma3Tower(Tower):
    def __init__(self, raw: dict[str, Any], loader: Loader, decoder: Decoder) -> None:
        super().__init__(loader, decoder.hidden_size, {})
        config = read_config(raw)
        names = "vision_tower.vision_model", "vision_tower"
        self._encoder = load_module(lambda: SiglipVisionModel(config.vision_config), loader, *names)
        self._projector = load_module(lambda: Gemma3MultiModalProjector(config), loader, "multi_modal_projector")
        self._side = config.vision_config.image_size
        self._num_tokens: int = config.mm_tokens_per_image
        self.max_stretch = self._num_tokens

    def count_tokens(self, height: int, width: int) -> int:
        return self._num_tokens if height == width == self._side else 0

    def embed_tile(self, pixels: Tensor, *extras: Tensor) -> Tensor:
        rows: Tensor = self._projector(self._encoder(pixel_values=pixels[None]).last_hidden_state)[0]
        return rows


load = Gemma3Tower
