"""Llama: attention with rotary positions, then a gated MLP, each behind an RMS norm."""

from collections.abc import Iterator

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, rotary_table
from tailrace.engine.models.config import DecoderConfig
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def load(config: Config, loader: Loader) -> Decoder:
    rotary, bias = rotary_table(config, config.heads.head_dim, loader), config.attention_bias

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        yield Attention(layer.at("self_attn"), norm, config.heads, rotary, qkv_bias=bias, output_bias=bias)
        norm = config.norm(layer.at("post_attention_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size, bias=config.mlp_bias)

    return Decoder(config, loader, block)
