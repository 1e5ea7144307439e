"""The rotary table. It is computed in float32 step by step as in training, since its rounding shows at long range."""

import math
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
import torch
from torch import Tensor

from tailrace.engine.layers.loader import Loader

Kind = Literal["default", "linear", "dynamic", "llama3", "yarn"]
KINDS = get_args(Kind)


class RotaryConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of config.json that describe rotary positions."""

    max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)] = 2048
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # the newer spelling of the two above
    # These two may also stand among the RoPE parameters.
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)] | None = None
    partial_rotary_factor: float | None = None

    default_rope: ClassVar[dict[str, Any]] = {}  # the family's RoPE parameters, if config.json has none


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """The RoPE parameters, however config.json spelled them."""

    rope_type: Kind
    rope_theta: float
    original_max_position_embeddings: int
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    llama_4_scaling_beta: float = 0.0


def rotary_table(config: RotaryConfig, head_dim: int, loader: Loader, *, partial: bool = False) -> Tensor:
    """As `AttentionSpec.rotary` takes it. Layers with the same parameters should share one.

    `partial` is for the families that rotate only the `partial_rotary_factor` of each head that comes first.
    """
    rope, num_positions = parse_rope(config), loader.max_model_len
    if rope.partial_rotary_factor != 1 and not partial:
        raise ValueError("partial_rotary_factor is not supported in this family")
    head_dim = rotated_size(rope, head_dim)
    factor = rope.factor or config.max_position_embeddings / rope.original_max_position_embeddings
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    amplitude = 1.0
    if rope.rope_type == "linear":
        frequencies = frequencies / factor
    elif rope.rope_type == "llama3":
        frequencies = _stretch(frequencies, factor, _llama3_kept(rope, frequencies))
    elif rope.rope_type == "yarn":
        frequencies = _stretch(frequencies, factor, _yarn_kept(rope, head_dim))
        amplitude = _yarn_amplitude(rope, factor)
    elif rope.rope_type == "dynamic" and num_positions > config.max_position_embeddings:
        # Up to that length dynamic scaling has no effect. Beyond it, the frequencies follow the sequence's length, so a
        # token's keys would depend on how its prompt was chunked.
        limit = config.max_position_embeddings
        raise ValueError(f"dynamic RoPE scaling is not supported beyond {limit} tokens: lower --max-model-len")
    return angle_table(frequencies, num_positions, amplitude).to(loader.backend.device)


def rotated_size(rope: Rope, head_dim: int) -> int:
    if (size := int(head_dim * rope.partial_rotary_factor)) % 2 or not size:
        raise ValueError(f"config.json: RoPE turns pairs of a head's elements, and cannot turn {size} elements")
    return size


def angle_table(frequencies: Tensor, num_positions: int, amplitude: float = 1.0) -> Tensor:
    """Built in place, since at a context of millions it takes gigabytes."""
    table = torch.arange(num_positions).float()[:, None] * frequencies.repeat(2)
    cosines, sines = table.chunk(2, dim=1)
    cosines.cos_()
    sines.sin_()
    return table.mul_(amplitude)


def position_scales(loader: Loader, rate: float, interval: int, first: int = 0) -> Tensor:
    """`AttentionSpec.query_scales` that grow with the logarithm of the whole intervals that a position has passed."""
    intervals = torch.arange(first, first + loader.max_model_len) // interval
    return (1 + rate * intervals.float().log1p()).to(loader.backend.device)


def parse_rope(config: RotaryConfig) -> Rope:
    given = config.rope_scaling or config.rope_parameters or config.default_rope
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "mrope":  # Qwen-VL's name for plain frequencies on three axes, which are all the same for text
        kind = "default"
    if kind not in KINDS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported in this family, only {', '.join(KINDS)}")
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError("RoPE parameters by layer type are not supported in this family")
    given = given | {"partial_rotary_factor": given.get("partial_rotary_factor") or config.partial_rotary_factor or 1}
    defaults = {"rope_theta": config.rope_theta, "original_max_position_embeddings": config.max_position_embeddings}
    if config.original_max_position_embeddings:  # as in transformers, the outer one wins
        given = given | {"original_max_position_embeddings": config.original_max_position_embeddings}
    try:
        return msgspec.convert(defaults | given | {"rope_type": kind}, Rope)
    except msgspec.ValidationError as error:
        raise ValueError(f"config.json, RoPE parameters: {error}") from None


def _stretch(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slow each frequency by `factor`, except for its share in `kept`."""
    kept = kept.clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _llama3_kept(rope: Rope, frequencies: Tensor) -> Tensor:
    turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
    return (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)


def _yarn_kept(rope: Rope, head_dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelengths = rope.original_max_position_embeddings / (2 * math.pi * turns)
        return head_dim * math.log(wavelengths) / (2 * math.log(rope.rope_theta))

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (torch.arange(head_dim // 2).float() - first) / ((last - first) or 0.001)


def _yarn_amplitude(rope: Rope, factor: float) -> float:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return growth(rope.mscale) / growth(rope.mscale_all_dim)
    return growth(1)
