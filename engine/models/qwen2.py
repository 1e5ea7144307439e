"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and an optional window in the later layers."""

from collections.abc import Iterator

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, rotary_table
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 151936
    intermediate_size: Positive = 22016
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    max_window_layers: int = 28  # despite its name, the number of first layers that have no window
    layer_types: list[str] | None = None

    @property
    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        return self.layer_windows(window, self.layer_types, first=self.max_window_layers)


def load(config: Config, loader: Loader) -> Decoder:
    rotary, windows = rotary_table(config, config.heads.head_dim, loader), config.windows

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        yield Attention(layer.at("self_attn"), norm, config.heads, rotary, window=windows[index], qkv_bias=True)
        norm = config.norm(layer.at("post_attention_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size)

    return Decoder(config, loader, block)
