"""The decoder of Gemma 3: a norm before and after every layer. Five layers in six slide, with their own RoPE."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from tailrace.engine.kernels.activation import GELU_TANH
from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, StreamEdit, rotary_table
from tailrace.engine.layers.rotary import RotaryConfig
from tailrace.engine.layers.stream_edits import NormUpdate
from tailrace.engine.models.config import FULL, SLIDING, DecoderConfig, Positive, every_nth_full
from tailrace.engine.models.decoder import Decoder


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    """The keys that Gemma 3 and Gemma 4 share."""

    hidden_size: Positive = 2304
    intermediate_size: Positive = 9216
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Positive = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None

    activations: ClassVar[tuple[str, ...]] = ("gelu_pytorch_tanh",)

    def rope_by_layer_type(self) -> dict[str, Any]:
        ropes = self.rope_parameters or self.default_rope
        if not all(kind in (SLIDING, FULL) and isinstance(rope, dict | None) for kind, rope in ropes.items()):
            raise ValueError("config.json: this family's rope_parameters must be given by layer type")
        return ropes

    def rotary_config(self, parameters: dict[str, Any]) -> RotaryConfig:
        return RotaryConfig(max_position_embeddings=self.max_position_embeddings, rope_parameters=parameters)


class Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 262208
    num_hidden_layers: Positive = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window: Positive | None = 4096
    sliding_window_pattern: Positive = 6
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    use_bidirectional_attention: bool | None = False

    overflows_float16: ClassVar[bool] = True
    norm_offset: ClassVar[float] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is set, and only causal attention is supported")

    @property
    def kinds(self) -> list[str]:
        return self.layer_types or every_nth_full(self.sliding_window_pattern, self.num_hidden_layers)

    @property
    def windows(self) -> list[int | None]:
        return self.layer_windows(self.sliding_window, self.kinds)

    def rope_of(self, kind: str) -> dict[str, Any]:
        """The older keys `rope_theta` and `rope_scaling` are those of the full layers."""
        given: dict[str, Any] = self.rope_by_layer_type().get(kind) or {}
        if kind == SLIDING:
            return {"rope_theta": self.rope_local_base_freq} | given
        return {"rope_theta": self.rope_theta} | given | (self.rope_scaling or {})


def load(config: Config, loader: Loader) -> Decoder:
    heads, kinds, windows, bias = config.heads, config.kinds, config.windows, config.attention_bias
    rotary = {
        kind: rotary_table(config.rotary_config(config.rope_of(kind)), heads.head_dim, loader)
        for kind in (SLIDING, FULL)
    }

    def block(index: int, layer: Loader) -> Iterator[Layer | StreamEdit]:
        yield Attention(
            layer.at("self_attn"),
            config.norm(layer.at("input_layernorm")),
            heads,
            rotary[kinds[index]],
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            scale=config.query_pre_attn_scalar**-0.5,
            window=windows[index],
            sees_ahead=True,
        )
        yield NormUpdate(config.norm(layer.at("post_attention_layernorm")))
        norm = config.norm(layer.at("pre_feedforward_layernorm"))
        yield GatedMlp(layer.at("mlp"), norm, config.intermediate_size, activation=GELU_TANH)
        yield NormUpdate(config.norm(layer.at("post_feedforward_layernorm")))

    scale = config.hidden_size**0.5
    return Decoder(config, loader, block, embedding_scale=scale, logit_cap=config.final_logit_softcapping)
