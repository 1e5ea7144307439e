"""GLM-4.7-Flash: DeepSeek-V3's layers, in other sizes, with a list of the layers that have experts."""

from typing import Literal

from tailrace.engine.models import deepseek_v3
from tailrace.engine.models.config import Count, Positive
from tailrace.engine.models.deepseek_v3 import load as load


class Config(deepseek_v3.Config, frozen=True, kw_only=True):
    vocab_size: Positive = 154880
    hidden_size: Positive = 2048
    intermediate_size: Positive = 10240
    num_hidden_layers: Positive = 47
    num_attention_heads: Positive = 20
    max_position_embeddings: Positive = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Positive | None = 768
    qk_nope_head_dim: Positive = 192
    v_head_dim: Positive = 256
    first_k_dense_replace: Count = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Positive = 1536
    n_routed_experts: Positive = 64
    num_experts_per_tok: Positive = 4
    n_group: Positive = 1
    topk_group: Positive = 1
    routed_scaling_factor: float = 1.8

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().has_experts(index)
        if len(self.mlp_layer_types) < self.num_hidden_layers:
            raise ValueError("config.json: mlp_layer_types has fewer entries than num_hidden_layers")
        return self.mlp_layer_types[index] == "sparse"
