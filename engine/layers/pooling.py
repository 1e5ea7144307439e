"""What follows the pooling of a prompt's hidden states. Every rank holds all of it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.layers.loader import Loader
from tailrace.ipc.pooling import Pooling


class Dense:
    """A linear layer, and perhaps a tanh. It is never quantized."""

    def __init__(self, loader: Loader, inputs: int, outputs: int, *, bias: bool = True, tanh: bool = True) -> None:
        self._backend, self._has_tanh = loader.backend, tanh
        weight = loader.tensor("weight", outputs, inputs)
        self._matrix = loader.backend.pack_router(weight, loader.tensor("bias", outputs) if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._backend.logits(x.to(self._backend.dtype), self._matrix)
        return self._backend.soft_cap(x, 1.0) if self._has_tanh else x


class Classifier:
    """A linear layer with one output. It runs on the host in float32, since in 16 bits many scores would tie."""

    def __init__(self, loader: Loader, inputs: int, *, bias: bool = True) -> None:
        self._weight = loader.tensor("weight", 1, inputs).to("cpu", torch.float32, copy=True).numpy()
        self._bias = float(loader.tensor("bias", 1)) if bias else 0.0

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        # Not a matrix product, whose order of sums would depend on the number of rows.
        scores: NDArray[np.float32] = (x * self._weight).sum(1, keepdims=True) + self._bias
        return scores


@dataclass(frozen=True)
class PoolingHead:
    """How one model pools, and the layers that the result then goes through."""

    pooling: Pooling
    dense: list[Dense] = field(default_factory=list)
    classifier: Classifier | None = None
