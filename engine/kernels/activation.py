"""The activation functions of MLPs and experts: plain data for the kernels, and their specification in torch."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, slots=True)
class Activation:
    """A gated pair gives `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`; one matrix gives `f(x)`."""

    function: Literal["silu", "gelu", "gelu_tanh", "relu2"]
    alpha: float = 1.0  # of silu alone: x * sigmoid(alpha * x)
    limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.function == "gelu":
            return functional.gelu(x)
        if self.function == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        if self.function == "relu2":
            return x.relu().square()
        return functional.silu(x) if self.alpha == 1 else x * torch.sigmoid(self.alpha * x)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self(gate) * (up + self.up_offset if self.up_offset else up)


SILU, GELU, GELU_TANH, RELU2 = Activation("silu"), Activation("gelu"), Activation("gelu_tanh"), Activation("relu2")
