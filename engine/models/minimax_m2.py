"""MiniMax-M2: attention whose queries, and keys, are normed over all heads at once, then experts picked by sigmoid."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from msgspec.structs import replace
from torch import Tensor

from tailrace.engine.kernels.backend import SplitNorm
from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Attention, Heads, Layer, Loader, Moe, RmsNorm, RoutedExperts, Router, rotary_table
from tailrace.engine.layers.sharding import features, split_heads
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 200064
    hidden_size: Positive = 3072
    intermediate_size: Positive = 1536
    num_hidden_layers: Positive = 62
    num_attention_heads: Positive = 48
    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 196608
    rope_theta: float = 5e6
    rotary_dim: Positive | None = None  # the releases' spelling of `partial_rotary_factor`
    num_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"  # releases state it, though transformers has no other

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        config = super().parse(raw)
        if config.rotary_dim and not config.partial_rotary_factor:
            return replace(config, partial_rotary_factor=config.rotary_dim / config.heads.head_dim)
        return config


class WholeNormAttention(Attention):
    """No rank has all the heads, so they add up their sums of squares before each norms its own."""

    def __init__(self, loader: Loader, norm: RmsNorm, heads: Heads, rotary: Tensor) -> None:
        super().__init__(loader, norm, heads, rotary)
        num_heads, num_kv_heads, head_dim = heads
        *earlier, own = split_heads(num_heads, num_kv_heads, self.group.size)[: self.group.rank + 1]
        # A KV head that several ranks hold is counted by the first of them.
        num_counted_earlier = earlier[-1].kv.stop - own.kv.start if earlier else 0

        def split_norm(name: str, count: int, held: range, first: int, num_uncounted: int) -> SplitNorm:
            weight = loader.at(name).vector("weight", count * head_dim).view(count, -1)[held.start : held.stop]
            counted = features(range(first + num_uncounted, first + len(held)), head_dim)
            return SplitNorm(first * head_dim, weight.flatten(), counted, count * head_dim, norm.eps)

        self._norms = (
            split_norm("q_norm", num_heads, own.queries, 0, 0),
            split_norm("k_norm", num_kv_heads, own.kv, len(own.queries), num_counted_earlier),
        )

    def project(self, x: Tensor) -> Tensor:
        qkv = super().project(x)
        return self.backend.split_rms_norm(
            qkv, self.all_reduce(self.backend.sum_squares(qkv, self._norms)), self._norms
        )


def load(config: Config, loader: Loader) -> Decoder:
    rotary, count = rotary_table(config, config.heads.head_dim, loader, partial=True), config.num_experts

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        yield WholeNormAttention(layer.at("self_attn"), config.norm(layer.at("input_layernorm")), config.heads, rotary)
        norm, moe = config.norm(layer.at("post_attention_layernorm")), layer.at("block_sparse_moe")
        if not moe.is_stored():  # a checkpoint may also use the name that other families have
            moe = layer.at("mlp")
        routing, bias = Routing(config.num_experts_per_tok, "sigmoid"), moe.tensor("e_score_correction_bias", count)
        router = Router(moe.at("gate"), norm.size, count, routing, correction_bias=bias)
        yield Moe(moe, norm, router, RoutedExperts(moe.at("experts"), count, norm.size, config.intermediate_size))

    return Decoder(config, loader, block)
