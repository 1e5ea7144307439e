"""The decoder of Qwen3-VL: Qwen3. Its RoPE has three axes, but a token of text has the same position on all."""

from tailrace.engine.models import qwen3
from tailrace.engine.models.config import Positive

load = qwen3.load


class Config(qwen3.Config, frozen=True, kw_only=True):
    max_position_embeddings: Positive = 128000
    rope_theta: float = 500000.0

    @property
    def windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers
