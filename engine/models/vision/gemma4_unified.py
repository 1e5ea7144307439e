"""The unified Gemma 4 has no encoder: each token is a projection of its own square of pixels."""

from typing import Any

from torch import Tensor
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

from tailrace.engine.layers import Loader
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.gemma4 import PatchTower
from tailrace.engine.models.vision.modules import load_module, read_config


class UnifiedTower(PatchTower):
    def __init__(self, raw: dict[str, Any], loader: Loader, decoder: Decoder) -> None:
        config = read_config(raw)
        super().__init__(config, loader, decoder, config.vision_config.model_patch_size)
        self._embedder = load_module(
            lambda: Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config),
            loader,
            *("vision_embedder", "embed_vision"),
            optional_level="multimodal_embedder.",
        )

    def encode(self, patches: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self._embedder(patches, positions).pooler_output
        return rows


load = UnifiedTower
