"""LoRA on the CPU kernels: the layout of csrc/lora.h, and the checks of its tensors."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.cpu.addresses import address_of
from tailrace.engine.kernels.cpu.experts import activation_record
from tailrace.engine.kernels.lora import LoraKernels, LoraPair, LoraStack, padded_rank
from tailrace.engine.kernels.memory import HugePageArena

_STRIP = 16


@dataclass
class CpuLora(LoraKernels):
    """It allocates and launches through its back end's methods of the same names, which put its calls on tapes."""

    native: ModuleType
    empty: Callable[[int, int], Tensor]
    run: Callable[..., Tensor]
    device = torch.device("cpu")
    dtype = torch.bfloat16

    def __post_init__(self) -> None:
        self._arena = HugePageArena()

    def _allocate(self, inputs: int, widths: tuple[int, ...], num_slots: int, max_rank: int) -> tuple[Tensor, Tensor]:
        shapes = (num_slots, len(widths), max_rank, _padded(inputs)), (num_slots, sum(map(_padded, widths)), max_rank)
        a, b = (self._arena.zeros(2 * torch.Size(shape).numel()).view(self.dtype).view(shape) for shape in shapes)
        return a, b

    def write(self, stack: LoraStack, slot: int, part: int, pair: LoraPair | None) -> None:
        stack.ranks[slot, part] = padded_rank(len(pair[0])) if pair else 0
        if pair:
            _write_strips(pair[0], stack.a[slot, part])
            _write_strips(pair[1], stack.b[slot, sum(map(_padded, stack.widths[:part])) :])

    def add_lora(self, product: Tensor, x: Tensor, stack: LoraStack, token_slots: Tensor) -> Tensor:
        tokens, (num_slots, num_parts, max_rank, _) = len(x), stack.a.shape
        address_of(product, (tokens, sum(stack.widths)))
        addresses = (each.data_ptr() for each in (stack.a, stack.b, stack.ranks, stack.bounds))
        record = struct.pack("4P4q", *addresses, stack.inputs, num_parts, num_slots, max_rank)
        slots = address_of(token_slots, (max(tokens, len(token_slots)),), torch.int32)
        return self.run(self.native.add_lora, product, record, slots, address_of(x, (tokens, stack.inputs)), tokens)

    def activate(self, product: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        rows, width = len(product), product.shape[1] // (1 + is_gated)
        arguments = activation_record(activation), is_gated, address_of(product, (rows, (1 + is_gated) * width))
        return self.run(self.native.activate, self.empty(rows, width), *arguments, rows, width)


def _padded(count: int) -> int:
    return count + -count % _STRIP


def _write_strips(matrix: Tensor, room: Tensor) -> None:
    outputs, inputs = matrix.shape
    padded = functional.pad(matrix.to(room.dtype), (0, -inputs % _STRIP, 0, -outputs % _STRIP)).contiguous()
    strips = padded.view(torch.int32).unflatten(0, (-1, _STRIP)).mT
    room.view(-1)[: padded.numel()].view(torch.int32).view(strips.shape).copy_(strips)
