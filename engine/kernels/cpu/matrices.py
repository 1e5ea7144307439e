"""Packed matrices. Each knows its format and the kernels that read it, so one back end can hold all formats."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor, float32

from tailrace.engine.kernels.backend import Matrix
from tailrace.engine.kernels.cpu.addresses import address_or_null
from tailrace.engine.kernels.cpu.cache import STRIP
from tailrace.engine.kernels.cpu.int4 import TURNED_GROUP, quantize_int4
from tailrace.engine.kernels.cpu.kept import KeptArena, MatrixShape
from tailrace.engine.kernels.cpu.unpacked import Layout, Unpacked, from_quantized
from tailrace.engine.kernels.fp8 import quantize_fp8
from tailrace.engine.kernels.memory import HugePageArena
from tailrace.engine.kernels.quantized import Weight

BITS = {"bfloat16": 16, "int8": 8, "grouped_int8": 8, "fp8": 8, "int4": 4}  # of a weight, in each format
_ARRAYS = ("words", "scales", "biases", "group_scales", "group_zeros", "order", "input_scales")  # as in the record
Half = tuple[Weight, Tensor | None]  # a weight and its bias. A gated matrix has two.


@dataclass(frozen=True, slots=True)
class CpuMatrix(Matrix):
    layout: Layout
    embed: Callable[..., None]
    linear: Callable[..., None]
    moe: Callable[..., None]
    record: bytes  # a `Matrix` of csrc/matrix.h
    outputs: int
    inputs: int
    gated: bool
    stack: int
    memory: dict[str, Tensor]  # what the record points into, by field


class Packer:
    """A quantized weight keeps its codes. A tensor is packed in `precision`: bfloat16, int8, fp8 or int4."""

    def __init__(self, native: ModuleType, pool: object) -> None:
        self._native, self._pool, self._arena = native, pool, HugePageArena()

    @contextmanager
    def into(self, arena: KeptArena) -> Iterator[None]:
        private, self._arena = self._arena, arena
        try:
            yield
        finally:
            self._arena = private

    @property
    def maps_weights(self) -> bool:
        return isinstance(self._arena, KeptArena) and self._arena.kept is not None

    def map_next(self, outputs: int, inputs: int) -> CpuMatrix:
        """A model's layers ask for their matrices in the same order at every load."""
        assert isinstance(self._arena, KeptArena) and self._arena.kept is not None
        shape = next(iter(self._arena.kept[len(self._arena.shapes) :]), None)
        if shape is None or (shape.outputs, shape.inputs) != (outputs, inputs):
            raise ValueError("the model has other matrices than when its weights were packed")
        return self._allocate(shape)

    def pack(self, halves: Sequence[Half], precision: str, stack: int = 1, has_bias: bool = False) -> CpuMatrix:
        """A matrix, or a stack with these as its first member. `has_bias` makes room for later members' biases."""
        if self.maps_weights:
            return self.map_next(*halves[0][0].shape)
        unpacked = self._unpacked(halves, precision)
        has_bias = has_bias or any(bias is not None for _, bias in halves)
        matrix = self._allocate(_shape_of(unpacked[0], halves[0][0].shape, len(halves) == 2, has_bias, stack))
        self._fill(matrix, 0, halves, unpacked)
        return matrix

    def pack_member(self, matrix: CpuMatrix, member: int, halves: Sequence[Half], precision: str) -> None:
        self._fill(matrix, member, halves, self._unpacked(halves, precision))

    def _unpacked(self, halves: Sequence[Half], precision: str) -> list[Unpacked]:
        tensors = [weight for weight, _ in halves if isinstance(weight, Tensor)]
        if not tensors:
            return [from_quantized(weight) for weight, _ in halves if not isinstance(weight, Tensor)]
        if precision == "fp8":
            return [from_quantized(quantize_fp8(tensor)) for tensor in tensors]
        tensors = [tensor.to("cpu", torch.bfloat16).contiguous() for tensor in tensors]
        inputs = tensors[0].shape[1]
        if precision == "int4":
            turned, input_scales = quantize_int4(self._native, self._pool, tensors)
            return [
                replace(each, layout=replace(each.layout, depth=inputs, is_turned=True), input_scales=input_scales)
                for each in map(from_quantized, turned)
            ]
        one_group = inputs + TURNED_GROUP
        return [Unpacked(Layout(precision, inputs, one_group, is_turned=precision == "int8"), each) for each in tensors]

    def _allocate(self, shape: MatrixShape) -> CpuMatrix:
        layout, dimensions = shape.layout, (shape.outputs, shape.inputs)
        if isinstance(self._arena, KeptArena):
            self._arena.shapes.append(shape)
        memory = {name: self._arena.zeros(size) for name, size in shape.sizes.items()}
        addresses = (memory[name].data_ptr() if name in memory else 0 for name in _ARRAYS)
        sizes = *dimensions, layout.depth, shape.gated, shape.stack, layout.group_size
        record = struct.pack("7P8q16s", *addresses, *sizes, layout.zero, layout.is_turned, layout.table)
        embed, linear, moe = (getattr(self._native, f"{name}_{layout.format}") for name in ("embed", "linear", "moe"))
        return CpuMatrix(layout, embed, linear, moe, record, *dimensions, shape.gated, shape.stack, memory)

    def _fill(self, matrix: CpuMatrix, member: int, halves: Sequence[Half], unpacked: Sequence[Unpacked]) -> None:
        assert len(unpacked) == 1 + matrix.gated
        for half, ((weight, bias), source) in enumerate(zip(halves, unpacked, strict=True)):
            assert (source.layout, weight.shape) == (matrix.layout, (matrix.outputs, matrix.inputs))
            assert bias is None or "biases" in matrix.memory
            bias = None if bias is None else bias.to("cpu", float32).contiguous()
            parts = source.weights, source.scales, source.group_scales, source.group_zeros
            addresses = (0 if part is None else part.data_ptr() for part in parts)
            num_groups = 0 if source.group_scales is None else source.group_scales.shape[1]
            bias_address = address_or_null(bias, (matrix.outputs,))
            record = struct.pack("5P2q", *addresses, bias_address, source.weights[:1].nbytes, num_groups)
            getattr(self._native, f"pack_{source.layout.format}")(self._pool, matrix.record, member, half, record)
        for name, values in {"order": unpacked[0].order, "input_scales": unpacked[0].input_scales}.items():
            if values is not None:
                matrix.memory[name].view(values.dtype)[member * len(values) :][: len(values)] = values


def _shape_of(like: Unpacked, shape: tuple[int, ...], gated: bool, has_bias: bool, stack: int) -> MatrixShape:
    layout, (outputs, inputs) = like.layout, shape
    columns = stack * (2 * (outputs + -outputs % STRIP) if gated else outputs + -outputs % (2 * STRIP))
    padded = layout.depth + -layout.depth % TURNED_GROUP
    groups = columns * -(-padded // layout.group_size)
    fields = {  # whether each is needed, and its bytes
        "words": (True, columns * padded * BITS[layout.format] // 8),
        "scales": (layout.format != "bfloat16", 4 * columns),
        "biases": (has_bias, 4 * columns),
        "group_scales": (like.group_scales is not None, 2 * groups),
        "group_zeros": (like.group_zeros is not None, groups),
        "order": (like.order is not None, 4 * stack * layout.depth),
        "input_scales": (like.input_scales is not None, 4 * stack * layout.depth),
    }
    sizes = {name: size for name, (is_needed, size) in fields.items() if is_needed}
    return MatrixShape(layout, outputs, inputs, gated, stack, sizes)
