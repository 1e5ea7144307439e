"""LFM2 with a mixture of experts in all but its first layers."""

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Layer, Loader, Moe, RmsNorm, RoutedExperts, Router
from tailrace.engine.models import lfm2
from tailrace.engine.models.config import Positive

load = lfm2.load


class Config(lfm2.Config, frozen=True, kw_only=True):
    hidden_size: Positive = 2048
    intermediate_size: Positive = 7168
    num_dense_layers: int = 2
    num_experts: Positive = 32
    num_experts_per_tok: Positive = 4
    moe_intermediate_size: Positive = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    def mlp(self, index: int, loader: Loader, norm: RmsNorm) -> Layer:
        if index < self.num_dense_layers:
            return super().mlp(index, loader, norm)
        count = self.num_experts
        routing = Routing(self.num_experts_per_tok, "sigmoid", self.norm_topk_prob, self.routed_scaling_factor)
        correction = loader.tensor("expert_bias", count) if self.use_expert_bias else None
        router = Router(loader.at("gate"), norm.size, count, routing, correction_bias=correction)
        experts = RoutedExperts(loader.at("experts"), count, norm.size, self.moe_intermediate_size)
        return Moe(loader, norm, router, experts)
