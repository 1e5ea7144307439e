"""The feed-forward layer. Each rank holds a slice of its width."""

from torch import Tensor

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, down_projection, gated_column_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm


class FeedForward:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not `gated`."""

    def __init__(
        self, loader: Loader, hidden_size: int, width: int, activation: Activation, *, gated: bool, bias: bool
    ) -> None:
        self._activation = activation
        self._down, own = down_projection(loader.at("down_proj"), width, hidden_size, bias)
        gate, up = ((loader.at(name), width, own) for name in ("gate_proj", "up_proj"))
        self._up = (
            gated_column_parallel(hidden_size, gate, up, bias) if gated else column_parallel(hidden_size, up, bias=bias)
        )

    def __call__(self, x: Tensor) -> Tensor:
        """This rank's share of the result."""
        return self._down(self._up.activated(x, self._activation))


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
