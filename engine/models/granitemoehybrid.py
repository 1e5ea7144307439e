"""Granite 4.0: Mamba-2 or attention, then an MLP, with or without experts beside it. Four multipliers scale the parts.

Two of them cost nothing here. Instead of multiplying every update by `residual_multiplier`, we keep the residual stream
divided by it: only the embeddings and the norms' epsilon change. `logits_scaling` goes into the last norm's weight.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from tailrace.engine.kernels.experts import Routing
from tailrace.engine.layers import (
    Attention,
    GatedMlp,
    Layer,
    Loader,
    Moe,
    RmsNorm,
    RoutedExperts,
    Router,
    SharedExpert,
    rotary_table,
)
from tailrace.engine.layers.expert_layouts import StackedLayout
from tailrace.engine.layers.mamba import Mamba2
from tailrace.engine.layers.scan import ScanHeads
from tailrace.engine.models.config import Positive
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.hybrid import RECURRENT, MambaConfig

Count = Annotated[int, Meta(ge=0)]
Divisor = Annotated[float, Meta(gt=0)]
EXPERTS = StackedLayout(up="input_linear.weight", down="output_linear.weight")


class Config(MambaConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    position_embedding_type: Literal["rope", "nope"] | None = None
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: Divisor = 1.0
    logits_scaling: Divisor = 1.0
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2  # 0 in the releases without experts
    shared_intermediate_size: Positive = 1024
    mamba_expand: Positive = 2
    mamba_n_heads: Positive = 128
    mamba_d_head: Positive | Literal["auto"] = "auto"
    mamba_n_groups: Positive = 1
    mamba_d_state: Positive = 256
    mamba_d_conv: Positive = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    older_keys: ClassVar[dict[str, str]] = {"layers_block_type": "layer_types"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError("there are experts, but num_experts_per_tok is 0")

    def norm(self, loader: Loader) -> RmsNorm:
        return RmsNorm(loader, self.hidden_size, self.rms_norm_eps / self.residual_multiplier**2)

    @property
    def mamba_heads(self) -> ScanHeads:
        head_dim, spare = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if spare or self.mamba_d_head not in ("auto", head_dim):
            raise ValueError("config.json: mamba_n_heads times mamba_d_head is not mamba_expand times hidden_size")
        return ScanHeads(self.mamba_n_heads, self.mamba_n_groups, self.mamba_d_state, head_dim, self.mamba_d_conv)


def load(config: Config, loader: Loader) -> Decoder:
    heads, kinds = config.heads, config.layer_kinds
    rotary = rotary_table(config, heads.head_dim, loader) if config.position_embedding_type == "rope" else None

    def block(index: int, layer: Loader) -> Iterator[Layer]:
        norm = config.norm(layer.at("input_layernorm"))
        if kinds[index] == RECURRENT:
            biases = {"bias": config.mamba_proj_bias, "conv_bias": config.mamba_conv_bias}
            yield Mamba2(layer.at("mamba"), norm, config.mamba_heads, config.rms_norm_eps, config.step_limits, **biases)
        else:
            bias, scale = config.attention_bias, config.attention_multiplier
            yield Attention(layer.at("self_attn"), norm, heads, rotary, qkv_bias=bias, output_bias=bias, scale=scale)

        norm, width = config.norm(layer.at("post_attention_layernorm")), config.shared_intermediate_size
        mlp = layer.at("shared_mlp").fused("input_linear", gate_proj=width, up_proj=width)
        mlp, moe = mlp.renamed(down_proj="output_linear"), layer.at("block_sparse_moe")
        if count := config.num_local_experts:
            router = Router(moe.at("router.layer"), norm.size, count, Routing(config.num_experts_per_tok))
            experts = RoutedExperts(moe, count, norm.size, config.intermediate_size, layout=EXPERTS)
            yield Moe(moe, norm, router, experts, SharedExpert(mlp, norm.size, width))
        else:
            yield GatedMlp(mlp, norm, width)

    decoder = Decoder(config, loader, block, embedding_scale=config.embedding_multiplier / config.residual_multiplier)
    decoder.norm.weight /= config.logits_scaling
    return decoder
