"""A layer's feed-forward part. Every rank holds a slice of each MLP's width, and returns its share of the sum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import Backend, Matrix


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return backend.linear(backend.gated_linear(x, self.gate_up), self.down)


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of MLPs. A token's experts are added in the order of their numbers, whatever else is in the batch."""

    router: Matrix
    experts: list[Mlp]
    experts_per_token: int
    renormalizes: bool  # the chosen experts' shares add up to 1

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        scores = backend.linear(x, self.router).float()
        best, chosen = scores.topk(self.experts_per_token)
        # softmax sums each row by itself, whereas the order of `sum` depends on the number of rows.
        shares = best.softmax(-1) if self.renormalizes else scores.softmax(-1).gather(1, chosen)

        by_expert = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        rows, shares = by_expert // self.experts_per_token, shares.flatten()[by_expert, None]
        total = torch.zeros_like(x, dtype=torch.float32)
        start = 0
        for expert, count in zip(self.experts, counts, strict=True):
            if count:
                own = slice(start, start + count)
                total.index_add_(0, rows[own], expert.forward(x[rows[own]], backend) * shares[own])
                start += count
        return total.to(x.dtype)
