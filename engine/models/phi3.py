"""Phi-3 and Phi-4: Llama with fused projections, a partial rotation, and LongRoPE."""

import math
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace.engine.layers import Attention, GatedMlp, Layer, Loader, rotary_table
from tailrace.engine.layers.rotary import Rope, angle_table, parse_rope, rotated_size
from tailrace.engine.models.config import DecoderConfig, Positive
from tailrace.engine.models.decoder import Decoder

LONG_ROPE = ("longrope", "su", "yarn")  # the first releases had the other two names for it


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 32064
    hidden_size: Positive = 3072
    intermediate_size: Positive = 8192
    max_position_embeddings: Positive = 4096
    original_max_position_embeddings: Positive | None = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    @property
    def long_rope(self) -> Rope | None:
        given = self.rope_scaling or self.rope_parameters or {}
        if given.get("rope_type", given.get("type")) not in LONG_ROPE:
            return None
        return parse_rope(replace(self, rope_scaling=given | {"rope_type": "default"}))


def load(config: Config, loader: Loader) -> Decoder:
    heads, width, window, rope = config.heads, config.intermediate_size, config.sliding_window, config.long_rope
    rotary = _long_table(config, rope, loader) if rope else rotary_table(config, heads.head_dim, loader, partial=True)
    queries, kv = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        attention = layer.at("self_attn").fused("qkv_proj", q_proj=queries, k_proj=kv, v_proj=kv)
        yield Attention(attention, config.norm(layer.at("input_layernorm")), heads, rotary, window=window)
        mlp = layer.at("mlp").fused("gate_up_proj", gate_proj=width, up_proj=width)
        yield GatedMlp(mlp, config.norm(layer.at("post_attention_layernorm")), width)

    decoder = Decoder(config, loader, block)
    if rope and loader.max_model_len > rope.original_max_position_embeddings:
        decoder.short_context = rope.original_max_position_embeddings
    return decoder


def _long_table(config: Config, rope: Rope, loader: Loader) -> Tensor:
    """The rows for short sequences and, if there can be any, those for long ones: see `Model.short_context`."""
    short, size = rope.original_max_position_embeddings, rotated_size(rope, config.heads.head_dim)
    if not len(rope.short_factor) == len(rope.long_factor) == size // 2:
        raise ValueError(f"config.json: short_factor and long_factor must have {size // 2} entries each")
    growth = math.log(max(rope.factor or config.max_position_embeddings / short, 1)) / math.log(max(short, 2))
    amplitude = math.sqrt(1 + growth) if rope.attention_factor is None else rope.attention_factor
    periods = rope.rope_theta ** (torch.arange(0, size, 2).float() / size)
    parts = [(rope.short_factor, short), (rope.long_factor, loader.max_model_len * (loader.max_model_len > short))]
    tables = [angle_table(1.0 / (torch.tensor(factors) * periods), count, amplitude) for factors, count in parts]
    return torch.cat(tables).to(loader.backend.device)
