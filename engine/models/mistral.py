"""Mistral: Llama with a sliding window and no biases."""

from collections.abc import Iterator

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


def load(config: Config, loader: Loader) -> Decoder:
    rotary, windows = rotary_table(config, config.heads.head_dim, loader), config.windows

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        yield Attention(layer.at("self_attn"), norm, config.heads, rotary, window=windows[index])
        norm = config.norm(layer.at("post_attention_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size)

    return Decoder(config, loader, block)
