"""The ways in which checkpoints store a layer's experts. Which one is found out from the tensors' names.

One by one, each is a module `N` with `gate_proj`, `up_proj` and `down_proj`, or Mixtral's `w1`, `w3` and `w2`.
Stacked, all of them are two tensors, whose first dimension is the expert.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights, ReadExpert
from tailrace.engine.layers.loader import Loader


@dataclass(frozen=True, slots=True)
class StackedLayout:
    """What a family's stacked tensors mean. Their shapes cannot tell: gpt-oss's `down_proj` is square."""

    is_transposed: bool = False  # [experts, inputs, outputs]
    is_interleaved: bool = False  # the outputs of gate and up alternate; otherwise the gate's come first
    up: str | None = None  # by default `gate_up_proj`, or `up_proj` without a gate. A bias's name adds `_bias`.
    down: str = "down_proj"


def expert_reader(loader: Loader, whole: ExpertsSpec, features: range, layout: StackedLayout) -> ReadExpert:
    """Reads the given `features` of an expert's width. The down bias goes with the first, so that it is added once."""
    if f"{loader.module}.{layout.down}" in loader.weights.names:
        return partial(_read_stacked, loader, whole, features, layout)
    projections = ("w1", "w3", "w2") if loader.at("0.w2").is_stored() else ("gate_proj", "up_proj", "down_proj")
    return partial(_read_single, loader, whole, features, projections)


def pass_over(loader: Loader, numbers: set[int]) -> None:
    """Counts the tensors of these experts as read: the ranks that hold them refuse any that they do not use."""
    prefix, modules = f"{loader.module}.", set(map(str, numbers))
    inside = (name for name in loader.weights.unread if name.startswith(prefix))
    loader.weights.unread -= {name for name in inside if name.removeprefix(prefix).partition(".")[0] in modules}


def _read_single(
    loader: Loader, whole: ExpertsSpec, features: range, projections: tuple[str, str, str], number: int
) -> ExpertWeights:
    gate, up, down = (loader.at(f"{number}.{name}") for name in projections)
    width, hidden_size = whole.width, whole.hidden_size

    def columns(projection: Loader) -> tuple[Tensor, Tensor | None]:
        bias = projection.tensor("bias", width)[features.start : features.stop] if whole.has_bias else None
        return projection.matrix((width, hidden_size), outputs=features), bias

    (gate_weight, gate_bias), (up_weight, up_bias) = columns(gate) if whole.is_gated else (None, None), columns(up)
    down_weight = down.matrix((hidden_size, width), inputs=features)
    down_bias = down.tensor("bias", hidden_size) if whole.has_bias else None
    return ExpertWeights(gate_weight, up_weight, down_weight, gate_bias, up_bias, None if features.start else down_bias)


def _read_stacked(
    loader: Loader, whole: ExpertsSpec, features: range, layout: StackedLayout, number: int
) -> ExpertWeights:
    own = slice(features.start, features.stop)

    def read(name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor | None]:
        # The stack is mapped anew for each expert, so that only one expert's pages are resident at a time.
        count = len(whole.own)
        bias = loader.tensor(f"{name}_bias", count, outputs)[number] if whole.has_bias else None
        if layout.is_transposed:
            return loader.tensor(name, count, inputs, outputs)[number].T, bias
        return loader.tensor(name, count, outputs, inputs)[number], bias

    def halves(fused: Tensor) -> tuple[Tensor | None, Tensor]:
        if not whole.is_gated:
            return None, fused[own]
        gate, up = (fused[::2], fused[1::2]) if layout.is_interleaved else fused.chunk(2)
        return gate[own], up[own]

    name = layout.up or ("gate_up_proj" if whole.is_gated else "up_proj")
    up, up_bias = read(name, (1 + whole.is_gated) * whole.width, whole.hidden_size)
    down, down_bias = read(layout.down, whole.hidden_size, whole.width)
    gate_bias, up_bias = (None, None) if up_bias is None else halves(up_bias)
    return ExpertWeights(*halves(up), down[:, own], gate_bias, up_bias, None if features.start else down_bias)
