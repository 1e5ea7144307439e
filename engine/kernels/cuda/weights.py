"""Quantized weights on a GPU: as small as on disk, and laid out so that a tile's codes and scales lie together."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.experts import ExpertsSpec, PlainExperts, ReadExpert
from tailrace.engine.kernels.quantized import QuantizedStack, QuantizedWeight, Weight4, fuse

STEP = 128  # the columns that a tile takes at a time
WORDS = STEP // 4


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TiledWeight4(Weight4):
    """The codes are int16 `[outputs, steps, WORDS]`. Nibble j of word i is the step's column `j * WORDS + i`."""

    def nibbles(self) -> Tensor:
        return torch.cat([self.codes >> shift & 15 for shift in range(0, 16, 4)], dim=2).flatten(1)[:, : self.columns]


def hold(
    weight: QuantizedWeight, device: torch.device, stack: QuantizedStack | None = None, index: int = 0, count: int = 1
) -> QuantizedStack:
    """Copies it to `index` of `stack` or, with none, of a new one with room for `count`."""
    member = _tiled(weight.with_tensors({name: part.to(device) for name, part in weight.by_output.items()}))
    stack = stack or _allocate(member, count, device)
    own = stack[index]
    for name, part in member.by_output.items():
        own.by_output[name].copy_(part)
    if own.order is not None and member.order is not None:
        own.order.copy_(member.order)
    return stack


def hold_experts(spec: ExpertsSpec, read: ReadExpert, dtype: torch.dtype, device: torch.device) -> PlainExperts:
    count, rows = len(spec.own), (1 + spec.is_gated) * spec.width
    up_bias, down_bias = (
        torch.zeros(count, outputs, dtype=dtype, device=device) if spec.has_bias else None
        for outputs in (rows, spec.hidden_size)
    )
    up = down = None
    for index, number in enumerate(spec.own):
        expert = read(number)
        first = fuse([expert.up] if expert.gate is None else [expert.gate, expert.up])
        assert isinstance(first, QuantizedWeight) and isinstance(expert.down, QuantizedWeight)
        up, down = hold(first, device, up, index, count), hold(expert.down, device, down, index, count)
        biases = (
            (up_bias, 0, expert.gate_bias),
            (up_bias, rows - spec.width, expert.up_bias),
            (down_bias, 0, expert.down_bias),
        )
        for stack, start, bias in biases:
            if stack is not None and bias is not None:
                stack[index, start : start + len(bias)].copy_(bias)
    assert up and down
    return PlainExperts(spec, up, down, up_bias, down_bias)


def _tiled(weight: QuantizedWeight) -> QuantizedWeight:
    if not isinstance(weight, Weight4):
        return weight
    nibbles = functional.pad(weight.nibbles(), (0, -weight.columns % STEP)).unflatten(1, (-1, 4, WORDS))
    words = torch.stack([nibbles[:, :, low] | nibbles[:, :, low + 1] << 4 for low in (0, 2)], dim=-1)
    tiled = TiledWeight4(**{field.name: getattr(weight, field.name) for field in fields(weight)})
    return replace(tiled, codes=words.view(torch.int16).squeeze(-1))


def _allocate(like: QuantizedWeight, count: int, device: torch.device) -> QuantizedStack:
    parts, rows = {}, count * len(like)
    for name, part in like.by_output.items():
        if part.ndim == 1 or (name == "codes" and part.ndim == 2):
            parts[name] = torch.empty(rows, *part.shape[1:], dtype=part.dtype, device=device)
        else:  # by group or step first, and by output second
            shape = part.shape[1], rows, *part.shape[2:]
            parts[name] = torch.empty(shape, dtype=part.dtype, device=device).transpose(0, 1)
    orders = None if like.order is None else torch.empty(count, like.columns, dtype=torch.int32, device=device)
    return QuantizedStack(replace(like.with_tensors(parts), order=None if orders is None else orders[0]), count, orders)
