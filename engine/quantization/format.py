"""The one way in which a native layer gets a matrix out of a checkpoint."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from tailrace.engine.weights import Weights


class CheckpointFormat(ABC):
    """Knows which tensors make up a matrix on disk, and how to cut a rank's part out of them."""

    # Ranks may cut a matrix only at multiples of these, such as the size of a block that shares a scale.
    output_multiple = 1
    input_multiple = 1

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings  # `quantization_config` of config.json

    @abstractmethod
    def read(self, weights: Weights, module: str, shape: tuple[int, int], outputs: slice, inputs: slice) -> Tensor:
        """A part of the module's matrix, which is `[outputs, inputs]` of `shape` when whole, for `Backend.pack`."""
