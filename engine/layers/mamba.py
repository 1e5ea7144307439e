"""Mamba-2, as in Nemotron-H and Granite 4.0-H."""

from torch import Tensor

from tailrace.engine.kernels.backend import PagedBatch, SplitNorm
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.recurrent import GatedNormSpec
from tailrace.engine.layers.linear import column_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.scan import ScanHeads, ScanLayer
from tailrace.engine.layers.sharding import shifted


class Mamba2(ScanLayer):
    """The checkpoint's input projection gives z, x, B, C and dt, which are our gates, values, keys, queries and steps.

    `eps` is the gated norm's, which spans a group's heads. With more ranks than groups, it needs an all-reduce.
    """

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        heads: ScanHeads,
        eps: float,
        step_limits: tuple[float, float],
        *,
        bias: bool,
        conv_bias: bool,
    ) -> None:
        width, key_width = heads.value_width, heads.key_width
        starts = width + key_width, width, 0
        super().__init__(loader, norm, heads, starts, conv_bias=conv_bias, output_bias=bias, step_limits=step_limits)
        own, first_step = self._own, 2 * width + 2 * key_width
        runs = [*(shifted(run, width) for run in self._qkv_channels), own.values, shifted(own.heads, first_step)]
        self._input = column_parallel(norm.size, (loader.at("in_proj"), first_step + heads.num_heads, runs), bias=bias)
        self._skips = self._by_head(loader, "D", heads)

        weight = loader.vector("norm.weight", width)[own.values.start : own.values.stop].clone()
        group_size = width // heads.num_key_heads
        self._split_norms: tuple[SplitNorm, ...] = ()
        if self.group.size <= heads.num_key_heads:
            self._gated_norm = GatedNormSpec(weight, group_size, eps, self._gate_column, gates_first=True)
        else:
            self._gated_norm = GatedNormSpec(None, len(weight), eps, self._gate_column, gates_first=True)
            held = (weight if group in own.key_heads else weight[:0] for group in range(heads.num_key_heads))
            self._split_norms = tuple(SplitNorm(0, each, range(len(each)), group_size, eps) for each in held)

    def _mix(self, qkv: Tensor, projected: Tensor, cache: StateCache, batch: PagedBatch) -> Tensor:
        x = self.backend.recurrent.mamba2(qkv, projected, self._skips, self._scan, cache, batch)
        x = self.backend.recurrent.gated_norm(x, projected, self._gated_norm)
        if norms := self._split_norms:
            x = self.backend.split_rms_norm(x, self.all_reduce(self.backend.sum_squares(x, norms)), norms)
        return x
