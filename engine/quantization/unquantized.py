"""A matrix that is stored as one tensor of floats."""

from torch import Tensor

from tailrace.engine.quantization.format import CheckpointFormat
from tailrace.engine.weights import Weights


class Unquantized(CheckpointFormat):
    def read(self, weights: Weights, module: str, shape: tuple[int, int], outputs: slice, inputs: slice) -> Tensor:
        return weights.read(f"{module}.weight", *shape)[outputs, inputs]
