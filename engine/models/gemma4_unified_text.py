"""The decoder of Gemma 4 12B: Gemma 4's, with no experts and no embeddings for each block."""

from typing import Any, Literal, Self

from tailrace.engine.models import gemma4_text
from tailrace.engine.models.config import Positive

load = gemma4_text.load


class Config(gemma4_text.Config, frozen=True, kw_only=True):
    max_position_embeddings: Positive = 262144
    sliding_window: Positive = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        return super().parse(raw | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})
