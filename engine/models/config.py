"""config.json, for the native families. A key that is left out means what it means to transformers."""

from typing import Annotated, Any

import msgspec

Positive = Annotated[int, msgspec.Meta(gt=0)]


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Llama, and the ways in which a family may differ from it."""

    vocab_size: Positive = 32000
    hidden_size: Positive = 4096
    intermediate_size: Positive = 11008
    num_hidden_layers: Positive = 32
    num_attention_heads: Positive = 32
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    is_causal: bool = True

    max_position_embeddings: Positive = 2048
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # the newer spelling of the two above
    original_max_position_embeddings: Positive | None = None  # these two may also stand among the RoPE parameters
    partial_rotary_factor: float | None = None

    attention_bias: bool = False  # on all four projections
    qkv_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False

    sliding_window: Positive | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0  # this many first layers have no window
    layer_types: list[str] | None = None

    num_experts: int = 0
    num_experts_per_tok: Positive = 1
    moe_intermediate_size: Positive | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        if self.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act {self.hidden_act!r} is not supported in this family, only silu")
        if not self.is_causal:
            raise ValueError("is_causal is false, and only causal attention is supported")
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.num_experts and self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is above the number of experts")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if unknown := set(self.layer_types or ()) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layers of type {min(unknown)} are not supported")

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense


class Family(msgspec.Struct, frozen=True):
    architecture: str
    options: dict[str, Any]  # the keys that it reads beyond `COMMON`, and its defaults
    fixed: dict[str, Any] = {}  # what it does whatever config.json says


# Any other key has no effect in transformers unless the family reads it, so it has none here.
COMMON = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
    *("original_max_position_embeddings", "partial_rotary_factor", "is_causal"),
)
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_DENSE_QWEN = _QWEN | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_QWEN3_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"attention_bias": False, "mlp_bias": False}),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096, "layer_types": None}),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _DENSE_QWEN, {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", _DENSE_QWEN | {"head_dim": 128, "attention_bias": False}, {"head_norm": True}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN3_MOE, {"head_norm": True}),
}


def is_native(raw: dict[str, Any]) -> bool:
    """A model that borrows a family's `model_type` for a class of its own is not of that family."""
    family = FAMILIES.get(str(raw.get("model_type")))
    return family is not None and architecture(raw, family.architecture).lower() == family.architecture.lower()


def architecture(raw: dict[str, Any], default: str) -> str:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else default


def parse_decoder(raw: dict[str, Any]) -> DecoderConfig:
    family = FAMILIES[raw["model_type"]]
    if "num_local_experts" in raw:
        raw = raw | {"num_experts": raw["num_local_experts"]}
    given = {key: raw[key] for key in (*COMMON, *family.options) if key in raw}
    try:
        return msgspec.convert(family.options | given | family.fixed, DecoderConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"config.json: {error}") from None
