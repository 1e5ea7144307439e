"""gpt-oss: attention with a sink for each head and a window in every other layer, then biased, clamped experts."""

from collections.abc import Iterator
from typing import Any, ClassVar

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Attention, Layer, Loader, Moe, RoutedExperts, Router, rotary_table
from tailrace.engine.layers.expert_layouts import StackedLayout
from tailrace.engine.models.config import DecoderConfig, Positive, every_nth_full
from tailrace.engine.models.decoder import Decoder

LAYOUT = StackedLayout(is_transposed=True, is_interleaved=True)


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 201088
    hidden_size: Positive = 2880
    intermediate_size: Positive = 2880
    num_hidden_layers: Positive = 36
    num_attention_heads: Positive = 64
    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 64
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: Positive | None = 128
    layer_types: list[str] | None = None
    num_experts: Positive = 128
    num_experts_per_tok: Positive = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    overflows_float16: ClassVar[bool] = True
    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    }

    @property
    def windows(self) -> list[int | None]:
        return self.layer_windows(self.sliding_window, self.layer_types or every_nth_full(2, self.num_hidden_layers))


def load(config: Config, loader: Loader) -> Decoder:
    heads, windows, bias, count = config.heads, config.windows, config.attention_bias, config.num_experts
    rotary = rotary_table(config, heads.head_dim, loader)
    swiglu = Activation("silu", config.swiglu_alpha, config.swiglu_limit, up_offset=1)

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, attention = config.norm(layer.at("input_layernorm")), layer.at("self_attn")
        yield Attention(
            attention, norm, heads, rotary, qkv_bias=bias, output_bias=bias, sinks=True, window=windows[index]
        )
        norm, mlp = config.norm(layer.at("post_attention_layernorm")), layer.at("mlp")
        router = Router(mlp.at("router"), norm.size, count, Routing(config.num_experts_per_tok), bias=True)
        shape = count, norm.size, config.intermediate_size
        yield Moe(
            mlp, norm, router, RoutedExperts(mlp.at("experts"), *shape, activation=swiglu, bias=True, layout=LAYOUT)
        )

    return Decoder(config, loader, block)
