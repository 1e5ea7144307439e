"""config.json. A family's own file declares its keys; one that is left out means what it means to transformers.

A key that a family does not declare has no effect in transformers' code for that family, so it has none here.
"""

from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec

from tailrace.engine.layers import Heads, Loader, RmsNorm
from tailrace.engine.layers.rotary import RotaryConfig

Positive = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
FULL, SLIDING = "full_attention", "sliding_attention"
C = TypeVar("C", bound=msgspec.Struct)


def parse_config(raw: dict[str, Any], schema: type[C]) -> C:
    try:
        return msgspec.convert(raw, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"config.json: {error}") from None


class DecoderConfig(RotaryConfig, frozen=True, kw_only=True):
    """The keys that every decoder has, with Llama's defaults."""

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

    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # the names of the one that the family has
    overflows_float16: ClassVar[bool] = False  # its releases' activations exceed 65,504, and every logit would be NaN
    norm_offset: ClassVar[float] = 0  # 1 in the families whose norms multiply by 1 + w

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        if "num_local_experts" in raw:  # transformers takes either name
            raw = raw | {"num_experts": raw["num_local_experts"]}
        return parse_config(raw, cls)

    def __post_init__(self) -> None:
        if self.hidden_act not in self.activations:
            raise ValueError(
                f"hidden_act {self.hidden_act!r} is not supported in this family, only {self.activations[0]}"
            )
        if not self.is_causal:
            raise ValueError("is_causal is false, and only causal attention is supported")
        if self.heads.num_heads % self.heads.num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count)

    def norm(self, loader: Loader) -> RmsNorm:
        """A norm of the residual stream."""
        return RmsNorm(loader, self.hidden_size, self.rms_norm_eps, self.norm_offset)

    def layer_windows(
        self, window: int | None, layer_types: list[str] | None, first: int = 0, limited: str = SLIDING
    ) -> list[int | None]:
        """`window` for the layers whose type is `limited` or, without `layer_types`, for all from `first` on."""
        if layer_types is None:
            return [window if index >= first else None for index in range(self.num_hidden_layers)]
        self.check_layer_types(layer_types, (FULL, limited))
        return [window if kind == limited else None for kind in layer_types]

    def check_layer_types(self, layer_types: list[str], known: tuple[str, ...]) -> None:
        if len(layer_types) != self.num_hidden_layers:
            raise ValueError("config.json: layer_types does not have num_hidden_layers entries")
        if unknown := set(layer_types).difference(known):
            raise ValueError(f"config.json: layers of type {min(unknown)} are not supported")


def every_nth_full(period: int, num_layers: int) -> list[str]:
    """The `layer_types` of a family that slides in all other layers."""
    return [SLIDING if (index + 1) % period else FULL for index in range(num_layers)]
