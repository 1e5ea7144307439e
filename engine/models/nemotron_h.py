"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention without positions, an MLP, or experts.

MLPs and experts have no gate, and square their ReLU.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from msgspec import field

from tailrace.engine.kernels.activation import RELU2
from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import Attention, Layer, Loader, Mlp, Moe, RmsNorm, RoutedExperts, Router, SharedExpert
from tailrace.engine.layers.latent_moe import LatentMoe
from tailrace.engine.layers.mamba import Mamba2
from tailrace.engine.layers.scan import ScanHeads
from tailrace.engine.models.config import FULL, Positive
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.hybrid import RECURRENT, MambaConfig

PATTERN = {"M": RECURRENT, "E": "moe", "*": FULL, "-": "mlp"}  # the letters of `hybrid_override_pattern`


class Config(MambaConfig, frozen=True, kw_only=True):
    vocab_size: Positive = 131072
    intermediate_size: Positive = 21504
    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 4096
    rms_norm_eps: float = field(default=1e-5, name="layer_norm_epsilon")
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Positive = 128
    mamba_head_dim: Positive = 64
    n_groups: Positive = 8
    ssm_state_size: Positive = 128
    conv_kernel: Positive = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    n_routed_experts: Positive = 8
    num_experts_per_tok: Positive = 2
    moe_intermediate_size: Positive = 7688
    moe_shared_expert_intermediate_size: Positive = 7688
    moe_latent_size: Positive | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Positive = 1
    topk_group: Positive = 1

    known_layer_types: ClassVar[tuple[str, ...]] = tuple(PATTERN.values())
    older_keys: ClassVar[dict[str, str]] = {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
        "num_local_experts": "n_routed_experts",
    }

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        """The list of layers says how many there are, whatever `num_hidden_layers` does."""
        letters = str(raw.get("hybrid_override_pattern") or "ME*-")
        kinds = raw.get("layer_types") or raw.get("layers_block_type") or [PATTERN.get(each, each) for each in letters]
        count = len(kinds) if isinstance(kinds, list) else 1  # anything else is refused for its type
        return super().parse(raw | {"layer_types": kinds, "num_hidden_layers": count})

    @property
    def mamba_heads(self) -> ScanHeads:
        dims = self.ssm_state_size, self.mamba_head_dim
        return ScanHeads(self.mamba_num_heads, self.n_groups, *dims, self.conv_kernel)


def load(config: Config, loader: Loader) -> Decoder:
    kinds = config.layer_kinds

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm, mixer = config.norm(layer.at("norm")), layer.at("mixer")
        if kinds[index] == RECURRENT:
            biases = {"bias": config.use_bias, "conv_bias": config.use_conv_bias}
            yield Mamba2(mixer, norm, config.mamba_heads, norm.eps, config.step_limits, **biases)
        elif kinds[index] == FULL:
            yield Attention(mixer, norm, config.heads, rotary=None)
        elif kinds[index] == "mlp":
            yield Mlp(mixer, norm, config.intermediate_size, activation=RELU2, bias=config.mlp_bias)
        else:
            yield _experts(config, mixer, norm)

    if not loader.is_stored():  # the releases' name; transformers' own is `model`
        loader = loader.at_root("backbone")
    return Decoder(config, loader.renamed(embed_tokens="embeddings", norm="norm_f"), block)


def _experts(config: Config, loader: Loader, norm: RmsNorm) -> Layer:
    count, latent_size, bias = config.n_routed_experts, config.moe_latent_size, config.mlp_bias
    weighting, groups = (config.norm_topk_prob, config.routed_scaling_factor), (config.n_group, config.topk_group)
    routing = Routing(config.num_experts_per_tok, "sigmoid", *weighting, None, *groups)
    correction = loader.tensor("gate.e_score_correction_bias", count)
    router = Router(loader.at("gate"), norm.size, count, routing, correction_bias=correction)
    shape = count, latent_size or norm.size, config.moe_intermediate_size
    experts = RoutedExperts(loader.at("experts"), *shape, activation=RELU2, gated=False)
    width = config.moe_shared_expert_intermediate_size
    shared = SharedExpert(loader.at("shared_experts"), norm.size, width, activation=RELU2, gated=False, bias=bias)
    if latent_size:
        return LatentMoe(loader, norm, router, experts, shared, latent_size, bias=bias)
    return Moe(loader, norm, router, experts, shared)
