"""Qwen3-Next: Qwen3.5 with experts, but its delta rule's projections are interleaved, and some MLPs may be dense."""

from typing import ClassVar

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import GatedMlp, Layer, Loader, RmsNorm
from tailrace.engine.models import qwen3_5_moe_text
from tailrace.engine.models.config import Positive

load = qwen3_5_moe_text.load


class Config(qwen3_5_moe_text.Config, frozen=True, kw_only=True):
    vocab_size: Positive = 151936
    intermediate_size: Positive = 5632
    num_hidden_layers: Positive = 48
    num_experts: int = 512
    num_experts_per_tok: Positive = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None

    is_interleaved: ClassVar[bool] = True

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=self.norm_topk_prob)

    def mlp(self, index: int, loader: Loader, norm: RmsNorm) -> Layer:
        if not self.num_experts or index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return GatedMlp(loader, norm, self.intermediate_size)
        return super().mlp(index, loader, norm)
