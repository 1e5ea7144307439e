"""Where a model keeps the LoRA adapters that a batch may use: one in each slot, cut up as the base matrices are.

Which slot each token uses is one tensor of the model's, which the runner fills before a pass. Its address never
changes, so tapes and graphs follow it, and a `Linear` needs no batch.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.lora import NO_ADAPTER, LoraPair, padded_rank
from tailrace.engine.kernels.memory import zeros


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    """A module of the checkpoint that an adapter may change, and this rank's part of it."""

    module: str
    shape: tuple[int, int]  # of the whole: outputs, inputs
    outputs: Tensor  # indices, in the order in which the rank has them
    inputs: Tensor


class LoraSlots:
    """All of a model's adapted products. `max_tokens` bounds a pass, with its padding."""

    def __init__(self, backend: Backend, num_slots: int, max_rank: int, max_tokens: int) -> None:
        self.backend, self.num_slots, self.max_rank = backend, num_slots, max_rank
        self.token_slots = torch.full((max_tokens,), NO_ADAPTER, dtype=torch.int32, device=backend.device)
        self.shapes: dict[str, tuple[int, int]] = {}  # by module; the same on every rank
        # PEFT saves a copy of these modules' own weights along with an adapter, and it must equal the checkpoint's.
        self.base_weights: dict[str, Callable[[], Tensor]] = {}
        self._products: list[Lora] = []

    def register(self, product: "Lora") -> None:
        self._products.append(product)
        self.shapes |= {target.module: target.shape for target in product.targets}

    def outline(self) -> Self:
        """Enough to check an adapter against, without the slots' memory, which a sleeping rank frees."""
        outline = copy(self)
        outline._products = []
        return outline

    def write(self, slot: int, pairs: Mapping[str, LoraPair]) -> None:
        """`pairs` are whole, by module. Those that are missing are left as in the base model."""
        for product in self._products:
            product.write(slot, pairs)


class Lora:
    """What adapters add to one product, whose parts are the `targets`."""

    def __init__(self, slots: LoraSlots, targets: Sequence[Target]) -> None:
        self.targets, self._token_slots, self._kernels = targets, slots.token_slots, slots.backend.lora
        widths = tuple(len(target.outputs) for target in targets)
        self._stack = self._kernels.new_stack(len(targets[0].inputs), widths, slots.num_slots, slots.max_rank)
        slots.register(self)

    def write(self, slot: int, pairs: Mapping[str, LoraPair]) -> None:
        for part, target in enumerate(self.targets):
            pair = pairs.get(target.module)
            self._kernels.write(self._stack, slot, part, pair and (pair[0][:, target.inputs], pair[1][target.outputs]))

    def add(self, product: Tensor, x: Tensor) -> Tensor:
        """In place of `product`, which is the base matrices' with `x`."""
        return self._kernels.add_lora(product, x, self._stack, self._token_slots)


class EmbeddingLora(Lora):
    """A token picks a column of A. That goes through the usual kernels, with the identity in A's place."""

    def __init__(self, slots: LoraSlots, module: str, vocab_size: int, width: int) -> None:
        backend, max_rank = slots.backend, padded_rank(slots.max_rank)
        outputs, inputs = (torch.arange(count, device=backend.device) for count in (width, max_rank))
        super().__init__(slots, [Target(module, (width, vocab_size), outputs, inputs)])
        self._columns = zeros((slots.num_slots, vocab_size, max_rank), backend.lora.dtype, backend.device)
        self._is_used = backend.is_capturable  # a graph cannot take the look-up in later

    def write(self, slot: int, pairs: Mapping[str, LoraPair]) -> None:
        if pair := pairs.get(module := self.targets[0].module):
            (rank, _), self._is_used = pair[0].shape, True
            self._columns[slot, :, :rank] = pair[0].T
            pairs = {module: (torch.eye(rank, self._columns.shape[2], device=pair[0].device), pair[1])}
        super().write(slot, pairs)

    def add(self, product: Tensor, x: Tensor) -> Tensor:
        """`x` holds the token ids."""
        if not self._is_used:
            return product
        return super().add(product, self._columns[self._token_slots[: len(x)], x].to(product.dtype))
