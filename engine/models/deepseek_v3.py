"""DeepSeek-V3 and Kimi-K2: latent attention, then a dense MLP in the first layers and experts in the rest.

The mixture has a sigmoid router, which picks among the best groups of experts, and a shared expert.
"""

import math
from collections.abc import Iterator
from typing import Literal

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import GatedMlp, Layer, Loader, Moe, RoutedExperts, Router, SharedExpert, rotary_table
from tailrace.engine.layers.mla import LatentHeads, Mla
from tailrace.engine.layers.rotary import parse_rope
from tailrace.engine.models.config import Count, DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class MixtureConfig(DecoderConfig, frozen=True, kw_only=True):
    """The keys of the feed-forward layers, which GLM-4.5 has too."""

    first_k_dense_replace: Count = 3
    moe_intermediate_size: Positive = 2048
    n_routed_experts: Positive = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Positive = 8
    n_group: Positive = 8
    topk_group: Positive = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    # transformers ignores these three, but the releases' own code does not, so any other value is refused.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def feed_forward(self, index: int, layer: Loader) -> Layer:
        norm, mlp = self.norm(layer.at("post_attention_layernorm")), layer.at("mlp")
        if not self.has_experts(index):
            return GatedMlp(mlp, norm, self.intermediate_size)
        weighting = bool(self.norm_topk_prob), self.routed_scaling_factor
        routing = Routing(
            self.num_experts_per_tok, "sigmoid", *weighting, num_groups=self.n_group, top_groups=self.topk_group
        )
        count, width, gate = self.n_routed_experts, self.moe_intermediate_size, mlp.at("gate")
        router = Router(gate, norm.size, count, routing, correction_bias=gate.tensor("e_score_correction_bias", count))
        shared_width = self.n_shared_experts * width
        shared = SharedExpert(mlp.at("shared_experts"), norm.size, shared_width) if shared_width else None
        return Moe(mlp, norm, router, RoutedExperts(mlp.at("experts"), count, norm.size, width), shared)


class Config(MixtureConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 129280
    hidden_size: Positive = 7168
    intermediate_size: Positive = 18432
    num_hidden_layers: Positive = 61
    num_attention_heads: Positive = 128
    max_position_embeddings: Positive = 4096
    q_lora_rank: Positive | None = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Positive = 64
    v_head_dim: Positive = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False

    @property
    def latent_heads(self) -> LatentHeads:
        ranks = self.q_lora_rank, self.kv_lora_rank
        return LatentHeads(self.num_attention_heads, self.qk_nope_head_dim, self.v_head_dim, *ranks)

    @property
    def attention_scale(self) -> float:
        """YaRN's correction for a longer context applies to whole heads, and not only to their rotated part."""
        rope, growth = parse_rope(self), 1.0
        if rope.rope_type != "default" and rope.mscale_all_dim:
            factor = rope.factor or self.max_position_embeddings / rope.original_max_position_embeddings
            growth += 0.1 * rope.mscale_all_dim * math.log(max(factor, 1))
        return growth**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)


def load(config: Config, loader: Loader) -> Decoder:
    rotary, scale = rotary_table(config, config.qk_rope_head_dim, loader), config.attention_scale
    heads, interleaved = config.latent_heads, bool(config.rope_interleave)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Mla(attention, norm, heads, rotary, scale, interleaved=interleaved, bias=config.attention_bias)
        yield config.feed_forward(index, layer)

    return Decoder(config, loader, block)
