"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from torch import Tensor

from tailrace.engine.kernels.backend import PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.recurrent import GatedNormSpec
from tailrace.engine.layers.linear import Columns, column_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.scan import ScanHeads, ScanLayer
from tailrace.engine.layers.sharding import shifted


class GatedDeltaNet(ScanLayer):
    """With `is_interleaved`, the checkpoint has Qwen3-Next's two input projections instead of Qwen3.5's four."""

    def __init__(self, loader: Loader, norm: RmsNorm, heads: ScanHeads, *, is_interleaved: bool = False) -> None:
        super().__init__(loader, norm, heads, (0, heads.key_width, 2 * heads.key_width))
        self._input = column_parallel(norm.size, *(self._interleaved if is_interleaved else self._apart)(loader, heads))
        # All heads have the same weight. Unlike these families' other norms, this one adds no 1 to it.
        weight = loader.vector("norm.weight", heads.value_dim).repeat(len(self._own.heads))
        self._gated_norm = GatedNormSpec(weight, heads.value_dim, norm.eps, self._gate_column, gates_first=False)

    def _apart(self, loader: Loader, heads: ScanHeads) -> list[Columns]:
        return [
            (loader.at("in_proj_qkv"), 2 * heads.key_width + heads.value_width, self._qkv_channels),
            (loader.at("in_proj_z"), heads.value_width, self._own.values),
            (loader.at("in_proj_a"), heads.num_heads, self._own.heads),
            (loader.at("in_proj_b"), heads.num_heads, self._own.heads),
        ]

    def _interleaved(self, loader: Loader, heads: ScanHeads) -> list[Columns]:
        """Key head after key head: its query, its key, its heads' values and their gates; and their b, then their a."""
        count, key_dim, value_dim = heads.heads_per_key, heads.key_dim, heads.value_dim
        stride = 2 * key_dim + 2 * count * value_dim
        owners = [divmod(head, count) for head in self._own.heads]
        queries = [shifted(range(key_dim), key_head * stride) for key_head in self._own.key_heads]
        values = [shifted(range(value_dim), key * stride + 2 * key_dim + member * value_dim) for key, member in owners]
        b = [shifted(range(1), 2 * count * key + member) for key, member in owners]
        keys, gates, a = (
            [shifted(run, offset) for run in runs]
            for runs, offset in ((queries, key_dim), (values, count * value_dim), (b, count))
        )
        return [
            (loader.at("in_proj_qkvz"), heads.num_key_heads * stride, queries + keys + values + gates),
            (loader.at("in_proj_ba"), 2 * heads.num_heads, a + b),
        ]

    def _mix(self, qkv: Tensor, projected: Tensor, cache: StateCache, batch: PagedBatch) -> Tensor:
        x = self.backend.recurrent.delta_rule(qkv, projected, self._scan, cache, batch)
        return self.backend.recurrent.gated_norm(x, projected, self._gated_norm)
