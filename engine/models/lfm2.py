"""LFM2: a short gated convolution or attention, then a gated MLP."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import field

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, RmsNorm, rotary_table
from tailrace.engine.layers.convolution import ShortConv
from tailrace.engine.models.config import FULL, Positive
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.hybrid import HybridConfig


class Config(HybridConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 65536
    hidden_size: Positive = 2560
    intermediate_size: Positive = 12288
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 128000
    rope_theta: float = 1000000.0
    rms_norm_eps: float = field(default=1e-5, name="norm_eps")
    tie_word_embeddings: bool = True
    full_attn_idxs: list[int] | None = None
    conv_width: Positive = field(default=3, name="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Positive = 256

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, "conv")
    older_keys: ClassVar[dict[str, str]] = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}

    def default_layer_type(self, index: int) -> str:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else "conv"

    @property
    def mlp_width(self) -> int:
        """Releases state the width of an ungated MLP with as many weights."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(width * self.block_ffn_dim_multiplier)
        return width + -width % self.block_multiple_of

    def mlp(self, index: int, loader: Loader, norm: RmsNorm) -> Layer:
        return GatedMlp(loader.renamed(gate_proj="w1", up_proj="w3", down_proj="w2"), norm, self.mlp_width)


def load(config: Config, loader: Loader) -> Decoder:
    rotary, kinds = rotary_table(config, config.heads.head_dim, loader), config.layer_kinds

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("operator_norm"))
        if kinds[index] == FULL:
            attention = layer.at("self_attn").renamed(o_proj="out_proj", q_norm="q_layernorm", k_norm="k_layernorm")
            yield Attention(attention, norm, config.heads, rotary, qk_norm=True)
        else:
            yield ShortConv(layer.at("conv"), norm, config.conv_width, bias=config.conv_bias)
        yield config.mlp(index, layer.at("feed_forward"), config.norm(layer.at("ffn_norm")))

    return Decoder(config, loader.renamed(norm="embedding_norm"), block)
