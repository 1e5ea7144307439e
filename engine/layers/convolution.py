"""Causal convolutions: how one is read, and LFM2's layer, which is little else."""

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.recurrent import ConvSpec
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import shifted, split_inputs
from tailrace.ipc.cache_spec import State


def read_conv(loader: Loader, channels: int, width: int, own: list[range], bias: bool) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a `ConvSpec` for the `own` channels, end to end."""
    rows = [channel for run in own for channel in run]
    weight = loader.tensor("weight", channels, 1, width)[rows, 0].T.contiguous()
    biases = loader.tensor("bias", channels)[rows] if bias else torch.zeros(len(rows))
    return weight.to(loader.backend.device, torch.float32), biases.to(loader.backend.device, torch.float32)


class ShortConv(Layer):
    """`out(C * conv(B * x))`, where one projection gives B, C and x. Each rank holds some channels."""

    def __init__(self, loader: Loader, norm: RmsNorm, width: int, *, bias: bool) -> None:
        super().__init__(loader, norm)
        size = norm.size
        shares = split_inputs(loader.at("out_proj").matrix((size, size)), self.group.size, "channels")
        own = shares[self.group.rank]
        b, c, x = (shifted(own, part * size) for part in range(3))
        self._input = column_parallel(size, (loader.at("in_proj"), 3 * size, [b, x, c]), bias=bias)
        self._conv = ConvSpec(*read_conv(loader.at("conv"), size, width, [own], bias), is_gated=True)
        self._output = row_parallel(loader.at("out_proj"), size, own, size, bias)
        self.cache_spec = State(tuple((width - 1) * len(share) for share in shares))

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert isinstance(cache, StateCache)
        projected = self._input(self.norm(residual, update))
        x = self.backend.recurrent.causal_conv(projected, self._conv, cache, batch)
        return self.all_reduce(self._output(x))
