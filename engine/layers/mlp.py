"""The feed-forward layer. Each rank holds a slice of its width."""

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import gated_column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm


class GatedMlp(Layer):
    """`down(silu(gate(x)) * up(x))`."""

    def __init__(self, loader: Loader, norm: RmsNorm, width: int, *, bias: bool = False) -> None:
        super().__init__(loader, norm)
        own = loader.split(width, "MLP features")[self.group.rank]
        gate, up = ((loader.at(name), width, own) for name in ("gate_proj", "up_proj"))
        self._gate_up = gated_column_parallel(norm.size, gate, up, bias)
        self._down = row_parallel(loader.at("down_proj"), width, own, norm.size, bias)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        x = self.backend.gated_linear(self.norm(residual, update), self._gate_up)
        return self.all_reduce(self.backend.linear(x, self._down))
