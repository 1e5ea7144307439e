"""What a layer needs to load itself. Each matrix is sliced, packed and dropped before the next is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.quantized import Weight, expanded
from tailrace.engine.layers.lora import LoraSlots
from tailrace.engine.quantization.format import CheckpointFormat
from tailrace.engine.quantization.stored import StoredMatrix
from tailrace.engine.weights import Weights


class Alias(NamedTuple):
    """Where the checkpoint really keeps a module that a layer asks for."""

    name: str
    start: int = 0  # in a fused matrix: its first output,
    total: int | None = None  # and the number of outputs in all
    order: Tensor | None = None  # the order in which to take the outputs of each head


_NO_ALIAS = Alias("")


@dataclass(frozen=True)
class Loader:
    """One module of a checkpoint, such as `model.layers.0.mlp`, as one rank reads it."""

    folder: Path
    weights: Weights
    format: CheckpointFormat
    backend: Backend
    group: RankGroup
    max_model_len: int
    on_progress: Callable[[int, int], None]
    head: str = "lm_head"  # the module that gives the logits
    aliases: Mapping[str, Alias] = field(default_factory=dict)  # of its children
    alias: Alias = _NO_ALIAS  # its own
    module: str = "model"
    is_expert_parallel: bool = False  # a rank holds some experts whole, instead of a slice of each
    lora: LoraSlots | None = None  # with --enable-lora

    def at(self, child: str) -> "Loader":
        alias = self.aliases.get(child, Alias(child))
        return replace(self, module=f"{self.module}.{alias.name}".lstrip("."), aliases={}, alias=alias)

    def at_root(self, module: str) -> "Loader":
        return replace(self, module=module, aliases={}, alias=_NO_ALIAS)

    def renamed(self, **names: str) -> "Loader":
        """For a checkpoint with other names for the children that a layer asks for, as in `o_proj="out_proj"`."""
        return replace(self, aliases={**self.aliases, **{child: Alias(name) for child, name in names.items()}})

    def fused(self, name: str, **outputs: int) -> "Loader":
        """For a checkpoint that stores these children, with so many outputs each, end to end in one matrix."""
        aliases, start = dict(self.aliases), 0
        for child, count in outputs.items():
            aliases[child] = Alias(name, start, sum(outputs.values()))
            start += count
        return replace(self, aliases=aliases)

    def reordered(self, order: Tensor, *children: str) -> "Loader":
        """Permutes the elements of each head in these children. Done to queries and keys alike, it changes no score."""
        return replace(self, aliases={**self.aliases, **{child: Alias(child, order=order) for child in children}})

    def skip(self) -> None:
        """The checkpoint may have tensors of this module, and they have no bearing on the answer."""
        self.weights.unread -= {name for name in self.weights.unread if name.startswith(f"{self.module}.")}

    def is_stored(self) -> bool:
        """Whether the checkpoint has any tensor of this module. Their names depend on the format."""
        return any(name.startswith(f"{self.module}.") for name in self.weights.names)

    def is_quantized(self) -> bool:
        return self.format.is_quantized(StoredMatrix(self.weights, self.module))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor that no format quantizes, such as a bias. It is a view of the file: copy what is to be kept."""
        return self.weights.read(f"{self.module}.{name}", *shape)[self._order(shape[0])]

    def vector(self, name: str, size: int) -> Tensor:
        """A float32 copy on the back end's device."""
        values = self.tensor(name, size)
        if values.is_cpu and values.isnan().any():
            raise ValueError(f"tensor {self.module}.{name} holds NaN")
        return values.to(self.backend.device, torch.float32, copy=True)

    def matrix(self, shape: tuple[int, int]) -> Weight:
        """This module's whole `[outputs, inputs]` matrix, quantized as it is stored. Cut it, and pack the rest."""
        start, total = self.alias.start, self.alias.total or shape[0]
        stored = self.format.read(StoredMatrix(self.weights, self.module), (total, shape[1]))
        return stored[start : start + shape[0]][self._order(shape[0])]

    def floats(self, shape: tuple[int, int]) -> Tensor:
        """The same, for the small matrices that no back end keeps quantized."""
        return expanded(self.matrix(shape))

    def stored_outputs(self, outputs: int) -> tuple[Tensor, int]:
        """Where each output of `matrix` stands in the checkpoint's module, and how many that has."""
        return self.alias.start + torch.arange(outputs)[self._order(outputs)], self.alias.total or outputs

    def _order(self, outputs: int) -> slice | Tensor:
        order = self.alias.order
        return slice(None) if order is None else torch.arange(outputs).view(-1, len(order))[:, order].flatten()
