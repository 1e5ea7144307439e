"""Qwen3.5 with a mixture of experts in every layer, beside a shared expert that has a gate of its own."""

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Layer, Loader, Moe, RmsNorm, RoutedExperts, Router, SharedExpert
from tailrace.engine.models import qwen3_5_text
from tailrace.engine.models.config import Positive

load = qwen3_5_text.load


class Config(qwen3_5_text.Config, frozen=True, kw_only=True):
    hidden_size: Positive = 2048
    num_hidden_layers: Positive = 40
    num_key_value_heads: Positive | None = 2
    num_experts: int = 256
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok)

    def mlp(self, index: int, loader: Loader, norm: RmsNorm) -> Layer:
        router = Router(loader.at("gate"), norm.size, self.num_experts, self.routing)
        experts = RoutedExperts(loader.at("experts"), self.num_experts, norm.size, self.moe_intermediate_size)
        width, gate = self.shared_expert_intermediate_size, loader.at("shared_expert_gate")
        shared = SharedExpert(loader.at("shared_expert"), norm.size, width, output_gate=gate)
        return Moe(loader, norm, router, experts, shared)
