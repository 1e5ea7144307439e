"""The ways in which checkpoints store a layer's experts. Which one is found out from the tensors' names.

One by one, each is a module `N` with `gate_proj`, `up_proj` and `down_proj`, or Mixtral's `w1`, `w3` and `w2`.
Stacked, all of them are two tensors, whose first dimension is the expert; and if quantized, their scales beside them.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights, ReadExpert
from tailrace.engine.kernels.quantized import Weight
from tailrace.engine.layers.linear import Projection, read_columns
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.sharding import as_index, take_inputs
from tailrace.engine.quantization.stored import StoredExpert


@dataclass(frozen=True, slots=True)
class StackedLayout:
    """What a family's stacked tensors mean. Their shapes cannot tell: gpt-oss's `down_proj` is square."""

    is_transposed: bool = False  # [experts, inputs, outputs]
    is_interleaved: bool = False  # the outputs of gate and up alternate; otherwise the gate's come first
    up: str | None = None  # by default `gate_up_proj`, or `up_proj` without a gate. A bias's name adds `_bias`.
    down: str = "down_proj"


def expert_reader(loader: Loader, whole: ExpertsSpec, layout: StackedLayout) -> ReadExpert:
    """Reads whole experts."""
    stack = f"{loader.module}.{layout.down}"
    if any(name.startswith(stack) for name in loader.weights.names):
        return partial(_read_stacked, loader, whole, layout)
    projections = ("w1", "w3", "w2") if loader.at("0.w2").is_stored() else ("gate_proj", "up_proj", "down_proj")
    return partial(_read_single, loader, whole, projections)


def cut_expert(expert: ExpertWeights, columns: range, module: str) -> ExpertWeights:
    """The part that feeds these `columns` of `down`. Its bias goes with the first, so that it is added once."""
    down, own = take_inputs(expert.down, columns, module)
    rows = as_index(own)
    gate = None if expert.gate is None else expert.gate[rows]
    gate_bias, up_bias = (None if bias is None else bias[rows] for bias in (expert.gate_bias, expert.up_bias))
    return ExpertWeights(gate, expert.up[rows], down, gate_bias, up_bias, None if columns.start else expert.down_bias)


def pass_over(loader: Loader, numbers: set[int]) -> None:
    """Counts the tensors of these experts as read: the ranks that hold them refuse any that they do not use."""
    prefix, modules = f"{loader.module}.", set(map(str, numbers))
    inside = (name for name in loader.weights.unread if name.startswith(prefix))
    loader.weights.unread -= {name for name in inside if name.removeprefix(prefix).partition(".")[0] in modules}


def _read_single(loader: Loader, whole: ExpertsSpec, projections: tuple[str, str, str], number: int) -> ExpertWeights:
    def read(name: str, outputs: int, inputs: int) -> Projection:
        return read_columns(inputs, (loader.at(f"{number}.{name}"), outputs, range(outputs)), whole.has_bias)

    gate, gate_bias = read(projections[0], whole.width, whole.hidden_size) if whole.is_gated else (None, None)
    up, up_bias = read(projections[1], whole.width, whole.hidden_size)
    down, down_bias = read(projections[2], whole.hidden_size, whole.width)
    return ExpertWeights(gate, up, down, gate_bias, up_bias, down_bias)


def _read_stacked(loader: Loader, whole: ExpertsSpec, layout: StackedLayout, number: int) -> ExpertWeights:
    def read(name: str, outputs: int, inputs: int) -> tuple[Weight, Tensor | None]:
        # The stack is mapped anew for each expert, so that only one expert's pages are resident at a time.
        count = len(whole.own)
        stored = StoredExpert(loader.weights, f"{loader.module}.{name}", number, count, layout.is_transposed)
        bias = loader.tensor(f"{name}_bias", count, outputs)[number] if whole.has_bias else None
        return loader.format.read(stored, (outputs, inputs)), bias

    name, width = layout.up or ("gate_up_proj" if whole.is_gated else "up_proj"), whole.width
    fused, bias = read(name, (1 + whole.is_gated) * width, whole.hidden_size)
    down, down_bias = read(layout.down, whole.hidden_size, width)
    if not whole.is_gated:
        return ExpertWeights(None, fused, down, None, bias, down_bias)
    gate, up = (slice(0, None, 2), slice(1, None, 2)) if layout.is_interleaved else (slice(width), slice(width, None))
    gate_bias, up_bias = (None, None) if bias is None else (bias[gate], bias[up])
    return ExpertWeights(fused[gate], fused[up], down, gate_bias, up_bias, down_bias)
