"""Mixtral: Mistral with a mixture of experts in place of every MLP."""

from collections.abc import Iterator

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Attention, Layer, Loader, Moe, RoutedExperts, Router, rotary_table
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    intermediate_size: Positive = 14336
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Positive | None = None
    num_experts: Positive = 8
    num_experts_per_tok: Positive = 2


def load(config: Config, loader: Loader) -> Decoder:
    rotary = rotary_table(config, config.heads.head_dim, loader)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        yield Attention(layer.at("self_attn"), norm, config.heads, rotary, window=config.sliding_window)
        norm = config.norm(layer.at("post_attention_layernorm"))
        moe, count = layer.at("block_sparse_moe"), config.num_experts
        if not moe.is_stored():  # a checkpoint may also use the name that other families have
            moe = layer.at("mlp")
        router = Router(moe.at("gate"), norm.size, count, Routing(config.num_experts_per_tok))
        yield Moe(moe, norm, router, RoutedExperts(moe.at("experts"), count, norm.size, config.intermediate_size))

    return Decoder(config, loader, block)
