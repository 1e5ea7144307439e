"""Qwen3-MoE: Qwen3's attention, then a mixture of experts, except in the layers that the config keeps dense."""

from collections.abc import Iterator

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, Moe, RoutedExperts, Router, rotary_table
from tailrace.engine.layers.expert_layouts import StackedLayout
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 151936
    hidden_size: Positive = 2048
    intermediate_size: Positive = 6144
    num_hidden_layers: Positive = 24
    num_key_value_heads: Positive | None = 4
    max_position_embeddings: Positive = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    num_experts: int = 128
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive | None = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None

    def has_experts(self, index: int) -> bool:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense


def load(config: Config, loader: Loader, layout: StackedLayout | None = None) -> Decoder:
    heads, bias = config.heads, config.attention_bias
    rotary = rotary_table(config, heads.head_dim, loader)
    window = config.sliding_window if config.use_sliding_window else None

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Attention(attention, norm, heads, rotary, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True)
        norm, mlp = config.norm(layer.at("post_attention_layernorm")), layer.at("mlp")
        if config.has_experts(index):
            count, width = config.num_experts, config.moe_intermediate_size or config.intermediate_size
            routing = Routing(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
            router = Router(mlp.at("gate"), norm.size, count, routing)
            yield Moe(mlp, norm, router, RoutedExperts(mlp.at("experts"), count, norm.size, width, layout=layout))
        else:
            yield GatedMlp(mlp, norm, config.intermediate_size)

    return Decoder(config, loader, block)
