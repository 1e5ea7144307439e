"""GLM-4.5 to 4.7: attention that rotates half of each head, then the feed-forward layers of DeepSeek-V3."""

from collections.abc import Iterator

from tailrace.engine.layers import Attention, Layer, Loader, rotary_table
from tailrace.engine.models.config import Count, Positive
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.deepseek_v3 import MixtureConfig


class Config(MixtureConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 151552
    intermediate_size: Positive = 10944
    num_hidden_layers: Positive = 46
    num_attention_heads: Positive = 96
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive = 1408
    n_routed_experts: Positive = 128
    n_group: Positive = 1
    topk_group: Positive = 1
    routed_scaling_factor: float = 1.0


def load(config: Config, loader: Loader) -> Decoder:
    rotary = rotary_table(config, config.heads.head_dim, loader, partial=True)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Attention(
            attention, norm, config.heads, rotary, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )
        yield config.feed_forward(index, layer)

    return Decoder(config, loader, block)
