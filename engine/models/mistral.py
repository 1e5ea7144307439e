"""Mistral: Llama with a sliding window and no biases."""

from collections.abc import Iterator

from torch import Tensor

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, rotary_table
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    intermediate_size: Positive = 14336
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: Positive | None = 4096
    layer_types: list[str] | None = None

    @property
    def windows(self) -> list[int | None]:
        return self.layer_windows(self.sliding_window, self.layer_types)


def load(config: Config, loader: Loader, query_scales: Tensor | None = None) -> Decoder:
    rotary, windows = rotary_table(config, config.heads.head_dim, loader), config.windows

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Attention(attention, norm, config.heads, rotary, window=windows[index], query_scales=query_scales)
        norm = config.norm(layer.at("post_attention_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size)

    return Decoder(config, loader, block)
