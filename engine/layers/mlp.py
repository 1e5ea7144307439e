"""The feed-forward layer. Each rank holds a slice of its width."""

from torch import Tensor

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, gated_column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm


class FeedForward:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not `gated`."""

    def __init__(
        self, loader: Loader, hidden_size: int, width: int, activation: Activation, *, gated: bool, bias: bool
    ) -> None:
        self._backend, self._activation, self._gated = loader.backend, activation, gated
        own = loader.split(width, "MLP features")[loader.group.rank]
        gate, up = ((loader.at(name), width, own) for name in ("gate_proj", "up_proj"))
        if gated:
            self._up = gated_column_parallel(hidden_size, gate, up, bias)
        else:
            self._up = column_parallel(hidden_size, up, bias=bias)
        self._down = row_parallel(loader.at("down_proj"), width, own, hidden_size, bias)

    def __call__(self, x: Tensor) -> Tensor:
        """This rank's share of the result."""
        multiply = self._backend.gated_linear if self._gated else self._backend.activated_linear
        return self._backend.linear(multiply(x, self._up, self._activation), self._down)


class Mlp(Layer):
    """A `FeedForward` with no gate, as a layer."""

    is_gated = False

    def __init__(
        self, loader: Loader, norm: RmsNorm, width: int, *, activation: Activation = SILU, bias: bool = False
    ) -> None:
        super().__init__(loader, norm)
        self._feed_forward = FeedForward(loader, norm.size, width, activation, gated=self.is_gated, bias=bias)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        return self.all_reduce(self._feed_forward(self.norm(residual, update)))


class GatedMlp(Mlp):
    """The same, with a gate."""

    is_gated = True
