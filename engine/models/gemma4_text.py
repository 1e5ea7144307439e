"""The decoder of Gemma 4: Gemma 3's, with larger heads in full layers, a norm on values and a scalar for each block.

The 26B-A4B model adds experts beside each MLP. The E models give each block an embedding of its own, and their late
layers attend over the caches of earlier ones.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.activation import GELU_TANH
from tailrace.engine.layers import Attention, GatedMlp, Heads, Layer, Loader, StreamEdit, rotary_table
from tailrace.engine.layers.rotary import angle_table, parse_rope
from tailrace.engine.layers.stream_edits import NormUpdate, ScaleStream
from tailrace.engine.models.config import FULL, SLIDING, Count, Positive, every_nth_full
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.gemma3_text import GemmaConfig
from tailrace.engine.models.gemma4_layers import DecoderWithLayerInputs, LayerInput, MlpAndExperts


class LayerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 262144
    num_hidden_layers: Positive = 30
    sliding_window: Positive = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    per_layer_config: dict[str, LayerConfig] | None = None  # by layer number: the newer spelling of the two above
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count | None = 262144
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None

    default_rope: ClassVar[dict[str, Any]] = {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }

    @property
    def kinds(self) -> list[str]:
        """Whatever config.json says, transformers makes the last layer a full one."""
        return [*(self.layer_types or every_nth_full(6, self.num_hidden_layers))[:-1], FULL]

    @property
    def windows(self) -> list[int | None]:
        return self.layer_windows(self.sliding_window, self.kinds)

    def rope_of(self, kind: str) -> dict[str, Any]:
        given: dict[str, Any] | None = self.rope_by_layer_type().get(kind)
        if not given:
            raise ValueError(f"config.json: rope_parameters has nothing for the {kind} layers")
        return given

    def heads_of(self, kind: str) -> Heads:
        if self.per_layer_config is not None:
            given = {int(index): layer for index, layer in self.per_layer_config.items()}
            layers = {given.get(index, LayerConfig()) for index, each in enumerate(self.kinds) if each == kind}
        elif kind == FULL:
            num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            layers = {LayerConfig(self.global_head_dim, num_kv_heads)}
        else:
            layers = {LayerConfig()}
        count, num_kv_heads, size = self.heads
        heads, *others = {Heads(count, one.num_key_value_heads or num_kv_heads, one.head_dim or size) for one in layers}
        if others or count % heads.num_kv_heads:
            raise ValueError(f"config.json: the {kind} layers need one shape of KV heads, which divide the query heads")
        return heads


def load(config: Config, loader: Loader) -> Decoder:
    kinds, windows, bias = config.kinds, config.windows, config.attention_bias
    rotary = {kind: _rotary(config, kind, loader) for kind in set(kinds)}
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    if set(kinds[: max(first_sharing, 0)]) != set(kinds):
        raise ValueError("config.json: num_kv_shared_layers leaves a type of layer with no cache to share")
    last_caching: dict[str, Attention] = {}

    def attention(index: int, layer: Loader) -> Attention:
        kind, shares = kinds[index], index >= first_sharing
        table, order = rotary[kind]
        projections = layer.at("self_attn").reordered(order, "q_proj", "k_proj", "q_norm", "k_norm")
        if shares:
            for name in ("k_proj", "v_proj", "k_norm"):  # the releases have them all the same
                projections.at(name).skip()
        attention = Attention(
            projections.renamed(v_proj="k_proj") if config.attention_k_eq_v and kind == FULL else projections,
            config.norm(layer.at("input_layernorm")),
            config.heads_of(kind),
            table,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            v_norm=True,
            cache_of=last_caching[kind] if shares else None,
            scale=1.0,
            window=windows[index],
            sees_ahead=config.use_bidirectional_attention == "vision" and kind == SLIDING,
        )
        if not shares:
            last_caching[kind] = attention
        return attention

    def block(index: int, layer: Loader) -> Iterator[Layer | StreamEdit]:
        yield attention(index, layer)
        yield NormUpdate(config.norm(layer.at("post_attention_layernorm")))
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and index >= first_sharing else 1)
        mlp = GatedMlp(layer.at("mlp"), config.norm(layer.at("pre_feedforward_layernorm")), width, activation=GELU_TANH)
        yield MlpAndExperts(config, layer, mlp) if config.enable_moe_block else mlp
        yield NormUpdate(config.norm(layer.at("post_feedforward_layernorm")))
        if config.hidden_size_per_layer_input:
            yield LayerInput(config, loader, index)
        yield ScaleStream(loader.backend, layer.tensor("layer_scalar", 1).item())

    decoder = DecoderWithLayerInputs if config.hidden_size_per_layer_input else Decoder
    scale = config.hidden_size**0.5
    return decoder(config, loader, block, embedding_scale=scale, logit_cap=config.final_logit_softcapping)


def _rotary(config: Config, kind: str, loader: Loader) -> tuple[Tensor, Tensor]:
    """A table, and the order of a head's elements that it is for.

    Proportional RoPE pairs the halves of a head, but turns only the first pairs. With those moved to the front it is a
    partial rotation, whose table is a quarter of the size.
    """
    head_dim, given = config.heads_of(kind).head_dim, config.rope_of(kind)
    if given.get("rope_type") != "proportional":
        return rotary_table(config.rotary_config(given), head_dim, loader), torch.arange(head_dim)
    rope = parse_rope(config.rotary_config(given | {"rope_type": "linear"}))
    num_pairs = int(rope.partial_rotary_factor * head_dim // 2)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, 2 * num_pairs, 2).float() / head_dim) / (rope.factor or 1)
    halves = torch.arange(head_dim).view(2, -1)
    order = torch.cat([halves[:, :num_pairs].flatten(), halves[:, num_pairs:].flatten()])
    return angle_table(frequencies, loader.max_model_len).to(loader.backend.device), order
