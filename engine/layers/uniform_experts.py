"""A back end holds a layer's experts in one stack, so they must all be quantized alike."""

import logging
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.kernels.experts import ExpertWeights, ReadExpert
from tailrace.engine.kernels.quantized import QuantizedWeight, Weight, can_fuse
from tailrace.engine.layers.loader import Loader

log = logging.getLogger(__name__)


class UniformExperts:
    """A `ReadExpert` that keeps the promises of `ExpertWeights`, or refuses. The first expert sets the pattern."""

    def __init__(self, loader: Loader, read: ReadExpert, first: int) -> None:
        self._read, self._module, self._reorders = read, loader.module, loader.format.reorders_inputs
        expert = self._read_ordered(first)
        self._has_two_orders = _has_two_orders(expert)
        if self._has_two_orders:
            log.warning("Gate and up of %s differ in g_idx, and so take twice their size", loader.module)
        self._first, self._pattern = first, _pattern(expert)

    def __call__(self, number: int) -> ExpertWeights:
        expert = self._read_ordered(number)
        if _pattern(expert) != self._pattern:
            raise ValueError(f"experts {self._first} and {number} of {self._module} are not quantized alike")
        if self._has_two_orders:
            expert = _with_one_order(expert)
        if _kind(expert.up) != _kind(expert.down) or not (expert.gate is None or can_fuse(expert.gate, expert.up)):
            raise ValueError(f"the matrices of expert {number} of {self._module} are not quantized alike")
        return expert

    def _read_ordered(self, number: int) -> ExpertWeights:
        """An expert that no calibration text reached has its inputs in their own order, unlike the others."""
        expert = self._read(number)
        if not self._reorders:
            return expert
        return expert._replace(gate=None if expert.gate is None else _ordered(expert.gate), up=_ordered(expert.up))


def _ordered(weight: Weight) -> Weight:
    if isinstance(weight, Tensor) or weight.order is not None:
        return weight
    return replace(weight, order=torch.arange(weight.inputs, dtype=torch.int32, device=weight.codes.device))


def _kind(weight: Weight) -> Hashable:
    return None if isinstance(weight, Tensor) else weight.kind


def _pattern(expert: ExpertWeights) -> list[Hashable]:
    weights = expert.gate, expert.up, expert.down
    return [(w.kind, w.group_size, w.order is None) if isinstance(w, QuantizedWeight) else None for w in weights]


def _has_two_orders(expert: ExpertWeights) -> bool:
    """Tools order both by the same inputs, so this is rare."""
    gate, up = expert.gate, expert.up
    if not (isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight)) or up.order is None:
        return False
    return not can_fuse(gate, up) and up.columns % up.group_size == 0 and len(set(_pattern(expert)[:2])) == 1


def _with_one_order(expert: ExpertWeights) -> ExpertWeights:
    """Both get the inputs twice, once in the order of each, and have scales of 0 for the other's copy."""
    gate, up = expert.gate, expert.up
    assert isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight)
    assert gate.order is not None and up.order is not None
    order, doubled = torch.cat([gate.order, up.order]), []
    for weight, factors in ((gate, (1, 0)), (up, (0, 1))):
        parts = {name: tensor.repeat(1, 2) for name, tensor in weight.by_output.items()}
        parts["scales"] = torch.cat([weight.scales * factor for factor in factors], dim=1)
        doubled.append(replace(weight.with_tensors(parts), order=order))
    return expert._replace(gate=doubled[0], up=doubled[1])
