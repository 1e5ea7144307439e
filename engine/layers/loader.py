"""What a layer needs to load itself. Each matrix is sliced, packed and dropped before the next is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend
from tailrace.engine.layers.sharding import TILE_WIDTH, split
from tailrace.engine.quantization.format import CheckpointFormat
from tailrace.engine.weights import Weights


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
    module: str = "model"
    is_expert_parallel: bool = False  # a rank holds some experts whole, instead of a slice of each

    def at(self, child: str) -> "Loader":
        return replace(self, module=f"{self.module}.{child}")

    def at_root(self, module: str) -> "Loader":
        return replace(self, module=module)

    def is_stored(self) -> bool:
        """Whether the checkpoint has any tensor of this module. Their names depend on the format."""
        return any(name.startswith(f"{self.module}.") for name in self.weights.names)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor that no format quantizes, such as a bias. It is a view of the file: copy what is to be kept."""
        return self.weights.read(f"{self.module}.{name}", *shape)

    def matrix(self, shape: tuple[int, int], outputs: range | None = None, inputs: range | None = None) -> Tensor:
        """The given outputs and inputs of this module's matrix; by default, all of them."""
        parts, multiples = [], (self.format.output_multiple, self.format.input_multiple)
        for share, size, multiple in zip((outputs, inputs), shape, multiples, strict=True):
            start, stop = (0, size) if share is None else (share.start, share.stop)
            if start % multiple or (stop % multiple and stop != size):
                raise ValueError(f"the ranks would cut {self.module} inside a block: lower --tensor-parallel-size")
            parts.append(slice(start, stop))
        return self.format.read(self.weights, self.module, shape, *parts)

    def split(self, count: int, what: str) -> list[range]:
        """Each rank's share of features that are the outputs of one matrix and the inputs of another."""
        multiple = math.lcm(self.format.output_multiple, self.format.input_multiple)
        return split(count, self.group.size, what, multiple=multiple, preferred=TILE_WIDTH)
