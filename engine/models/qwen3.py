"""Qwen3: Qwen2 with a norm on each query and key head, and biases only if the config asks for them."""

from collections.abc import Iterator

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, rotary_table
from tailrace.engine.models import qwen2
from tailrace.engine.models.config import Positive
from tailrace.engine.models.decoder import Decoder


class Config(qwen2.Config, frozen=True, kw_only=True):
    head_dim: Positive | None = 128
    attention_bias: bool = False


def load(config: Config, loader: Loader) -> Decoder:
    heads, windows, bias = config.heads, config.windows, config.attention_bias
    rotary = rotary_table(config, heads.head_dim, loader)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Attention(
            attention, norm, heads, rotary, window=windows[index], qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        norm = config.norm(layer.at("post_attention_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size)

    return Decoder(config, loader, block)
