"""Ministral 3 and Mistral Medium 3.5: Mistral, with queries that grow beyond the context of its first training."""

from typing import Any, ClassVar

from tailrace.engine.layers import Loader
from tailrace.engine.layers.rotary import parse_rope, position_scales
from tailrace.engine.models import mistral
from tailrace.engine.models.config import Positive
from tailrace.engine.models.decoder import Decoder


class Config(mistral.Config, frozen=True, kw_only=True):
    vocab_size: Positive = 131072
    num_hidden_layers: Positive = 34
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    @property
    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


def load(config: Config, loader: Loader) -> Decoder:
    rope = parse_rope(config)
    scales = position_scales(loader, rope.llama_4_scaling_beta, rope.original_max_position_embeddings)
    return mistral.load(config, loader, scales)
