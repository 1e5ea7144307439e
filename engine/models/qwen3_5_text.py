"""The decoder of Qwen3.5 and later: the gated delta rule in three layers of four, and gated attention in the fourth."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, RmsNorm, rotary_table
from tailrace.engine.layers.gated_delta import GatedDeltaNet
from tailrace.engine.layers.scan import ScanHeads
from tailrace.engine.models.config import FULL, Positive
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.hybrid import RECURRENT, HybridConfig
from tailrace.engine.models.wrapper import find_decoder


class Config(HybridConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 248320
    intermediate_size: Positive = 12288
    num_attention_heads: Positive = 16
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: Positive = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: Positive = 4
    linear_num_value_heads: Positive = 32
    linear_num_key_heads: Positive = 16
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    linear_conv_kernel_dim: Positive = 4
    # Releases state these. transformers ignores them and vLLM does not, so another value has no agreed meaning.
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] | None = None

    norm_offset: ClassVar[float] = 1
    is_interleaved: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate is false, which is not supported in this family")

    def default_layer_type(self, index: int) -> str:
        return RECURRENT if (index + 1) % self.full_attention_interval else FULL

    @property
    def delta_heads(self) -> ScanHeads:
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        return ScanHeads(self.linear_num_value_heads, self.linear_num_key_heads, *dims, self.linear_conv_kernel_dim)

    def mlp(self, index: int, loader: Loader, norm: RmsNorm) -> Layer:
        return GatedMlp(loader, norm, self.intermediate_size)


def load(config: Config, loader: Loader) -> Decoder:
    heads, kinds, bias = config.heads, config.layer_kinds, config.attention_bias
    rotary = rotary_table(config, heads.head_dim, loader, partial=True)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        if kinds[index] == RECURRENT:
            yield GatedDeltaNet(layer.at("linear_attn"), norm, config.delta_heads, is_interleaved=config.is_interleaved)
        else:
            yield Attention(
                layer.at("self_attn"), norm, heads, rotary, qkv_bias=bias, output_bias=bias, qk_norm=True, has_gate=True
            )
        yield config.mlp(index, layer.at("mlp"), config.norm(layer.at("post_attention_layernorm")))

    # Saved without its tower, this decoder often keeps the names that it had in the wrapper.
    return Decoder(config, find_decoder(loader), block)
