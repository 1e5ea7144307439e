"""Quantized weights as back ends take them. Every format on disk is read into one of two records, without loss.

Each tensor but `order` has a row for each output, so outputs can be cut, reordered and fused at will. Tensors may have
any strides and device, and may be views of a file: a back end copies what it keeps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

GROUP_MULTIPLE = 16
INT4 = tuple(float(code - 8) for code in range(16))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class QuantizedWeight(ABC):
    """An `[outputs, inputs]` weight. Each run of `group_size` columns in a row has a scale; the last may be short."""

    codes: Tensor
    scales: Tensor  # [outputs, groups]
    group_size: int  # a multiple of GROUP_MULTIPLE, unless there is one group: then it is `columns`
    inputs: int
    # int32 [columns]: column c multiplies input `order[c]`. An input may appear twice, or not at all, so `columns` need
    # not equal `inputs`. None means that column c multiplies input c.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def columns(self) -> int:
        return self.inputs if self.order is None else len(self.order)

    @property
    def by_output(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output, by field."""
        held = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "order"}
        return {name: value for name, value in held.items() if isinstance(value, Tensor)}

    @property
    def kind(self) -> Hashable:
        """The same for weights that differ only in their sizes and in the contents of their tensors."""
        return tuple((name, tensor.dtype) for name, tensor in self.by_output.items())

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | list[int] | Tensor) -> Self:
        return self.with_tensors({name: tensor[outputs] for name, tensor in self.by_output.items()})

    def with_tensors(self, by_field: dict[str, Tensor]) -> Self:
        return replace(self, **by_field)  # type: ignore[arg-type]

    @property
    def column_multiple(self) -> int:
        """`take_columns` cuts only at multiples of this: between groups or, if there is just one, between bytes."""
        return self.group_size if self.group_size < self.columns else self.columns // self.codes.shape[1]

    def take_columns(self, columns: range) -> Self:
        """Without an `order`, they become all of its inputs."""
        cut, per_byte = {}, self.columns // self.codes.shape[1]
        for name, tensor in self.by_output.items():
            if tensor.ndim == 2:
                width = per_byte if name == "codes" else self.group_size
                cut[name] = tensor[:, columns.start // width : math.ceil(columns.stop / width)]
        weight = replace(self.with_tensors(cut), group_size=min(self.group_size, len(columns)))
        if self.order is None:
            return replace(weight, inputs=len(columns))
        return replace(weight, order=self.order[columns.start : columns.stop])

    def expand(self) -> Tensor:
        """The float32 weight that this stands for: the specification of every product."""
        values = self._values()
        if self.order is None:
            return values
        return values.new_zeros(self.shape).index_add_(1, self.order, values)

    @abstractmethod
    def _values(self) -> Tensor:
        """Float32 `[outputs, columns]`."""

    def _by_column(self, by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(self.group_size, dim=1)[:, : self.columns]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Weight8(QuantizedWeight):
    """`codes * scales`. The codes are int8 or float8_e4m3fn `[outputs, columns]`, and the scales are float32."""

    def _values(self) -> Tensor:
        return self.codes.float().mul_(self._by_column(self.scales))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Weight4(QuantizedWeight):
    """`(table[code] - table[zero]) * scales * output_scales`.

    The codes are uint8 `[outputs, columns / 2]`, with the even column in the low nibble. The scales are bfloat16,
    float16 or float32: with groups of 16 or 32, a back end that widens them outgrows the checkpoint.
    """

    table: tuple[float, ...]  # INT4 or E2M1
    zeros: Tensor | None = None  # uint8 [outputs, groups], only with INT4: the code that stands for 0
    output_scales: Tensor | None = None  # float32 [outputs]

    @property
    def kind(self) -> Hashable:
        return super(Weight4, self).kind, self.table  # a bare super() fails in a dataclass with slots

    def nibbles(self) -> Tensor:
        """`[outputs, columns]`."""
        return unpack_nibbles(self.codes)

    def _values(self) -> Tensor:
        table = _on_device(self.table, self.codes.device)
        values = table[self.nibbles().int()]
        if self.zeros is not None:
            values -= self._by_column(table[self.zeros.int()])
        values *= self._by_column(self.scales)
        return values if self.output_scales is None else values.mul_(self.output_scales[:, None])


@cache
def _on_device(table: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied once, since a CUDA graph can't hold a copy from the host."""
    return torch.tensor(table, device=device)


@dataclass(frozen=True, slots=True)
class QuantizedStack:
    """Weights of one kind and shape, such as a layer's experts."""

    rows: QuantizedWeight  # the outputs of all of them, end to end
    count: int
    orders: Tensor | None  # int32 [count, columns]: each one's `order`

    def __getitem__(self, member: int) -> QuantizedWeight:
        outputs = len(self.rows) // self.count
        own = self.rows[member * outputs : (member + 1) * outputs]
        return own if self.orders is None else replace(own, order=self.orders[member])


Weight = Tensor | QuantizedWeight  # a tensor is `[outputs, inputs]`, of any floating dtype, strides and device


def expanded(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.expand()


def can_fuse(first: Weight, second: Weight) -> bool:
    """Whether the outputs of two weights with the same inputs can be the rows of one."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if (first.kind, first.group_size) != (second.kind, second.group_size):
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def fuse(weights: Sequence[Weight]) -> Weight:
    """One weight with the outputs of all these, end to end."""
    first = weights[0]
    assert all(can_fuse(first, weight) for weight in weights[1:])
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([expanded(weight) for weight in weights])
    parts = [weight.by_output for weight in weights if isinstance(weight, QuantizedWeight)]
    return first.with_tensors({name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """uint8 `[..., n]` to `[..., 2 * n]`, the low nibble first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
