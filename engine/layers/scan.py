"""What the gated delta rule and Mamba-2 share: project, convolve, scan, gate and norm, and project back.

A rank's first product gives `[queries | keys | values | gates | time steps | ...]`, and the convolution takes the first
three. Its state is its heads' matrices, and then the convolution's history.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.recurrent import ConvSpec, ScanSpec
from tailrace.engine.layers.convolution import read_conv
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import Linear, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import features, shifted, split
from tailrace.ipc.cache_spec import State


@dataclass(frozen=True, slots=True)
class ScanShard:
    """A rank's heads and the key heads that they read; and the same again, counted in features."""

    heads: range
    key_heads: range
    values: range
    keys: range


@dataclass(frozen=True, slots=True)
class ScanHeads:
    """Of one whole layer. Mamba-2 calls its key heads groups, and their size the state's."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_key_heads:
            heads, groups = self.num_heads, self.num_key_heads
            raise ValueError(f"config.json: {heads} recurrent heads do not divide among {groups} key heads or groups")

    @property
    def heads_per_key(self) -> int:
        return self.num_heads // self.num_key_heads

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_dim

    def split(self, num_ranks: int) -> list[ScanShard]:
        """A rank gets whole key heads with all their heads or, if there are too few, some of the heads of one."""
        count = self.heads_per_key
        if num_ranks > self.num_heads:
            problem = f"cannot share {self.num_heads} recurrent heads among {num_ranks} ranks"
            raise ValueError(f"{problem}: lower --tensor-parallel-size")
        if num_ranks <= self.num_key_heads:
            shares = [features(own, count) for own in split(self.num_key_heads, num_ranks, "key heads")]
        else:
            teams = enumerate(split(num_ranks, self.num_key_heads, "ranks"))
            shares = [shifted(own, key * count) for key, ranks in teams for own in split(count, len(ranks), "heads")]
        return [self._shard(heads, range(heads[0] // count, heads[-1] // count + 1)) for heads in shares]

    def _shard(self, heads: range, key_heads: range) -> ScanShard:
        return ScanShard(heads, key_heads, features(heads, self.value_dim), features(key_heads, self.key_dim))


class ScanLayer(Layer):
    """The base of the layers with a recurrent state. A subclass sets `_input`, and computes the scan in `_mix`.

    `conv_starts` says at which of the stored convolution's channels the queries, keys and values begin.
    """

    _input: Linear

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        heads: ScanHeads,
        conv_starts: tuple[int, int, int],
        *,
        conv_bias: bool = False,
        output_bias: bool = False,
        step_limits: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        super().__init__(loader, norm)
        shards = heads.split(self.group.size)
        self._own = own = shards[self.group.rank]
        self._qkv_channels = list(map(shifted, (own.keys, own.keys, own.values), conv_starts))
        self._gate_column = sum(map(len, self._qkv_channels))

        decay_rates, step_biases = (self._by_head(loader, name, heads) for name in ("A_log", "dt_bias"))
        sizes, step_column = (len(own.key_heads), heads.key_dim, heads.value_dim), self._gate_column + len(own.values)
        self._scan = ScanSpec(*sizes, decay_rates.exp(), step_biases, step_column, step_limits)
        channels = 2 * heads.key_width + heads.value_width
        conv = read_conv(loader.at("conv1d"), channels, heads.conv_width, self._qkv_channels, conv_bias)
        self._conv = ConvSpec(*conv, state_offset=self._scan.state_size)
        self._output = row_parallel(loader.at("out_proj"), heads.value_width, own.values, norm.size, output_bias)

        def state_size(shard: ScanShard) -> int:
            history = (heads.conv_width - 1) * (2 * len(shard.keys) + len(shard.values))
            return len(shard.values) * heads.key_dim + history

        self.cache_spec = State(tuple(map(state_size, shards)))

    def _by_head(self, loader: Loader, name: str, heads: ScanHeads) -> Tensor:
        return loader.vector(name, heads.num_heads)[self._own.heads.start : self._own.heads.stop].clone()

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert isinstance(cache, StateCache)
        projected = self._input(self.norm(residual, update))
        qkv = self.backend.recurrent.causal_conv(projected, self._conv, cache, batch)
        return self.all_reduce(self._output(self._mix(qkv, projected, cache, batch)))

    @abstractmethod
    def _mix(self, qkv: Tensor, projected: Tensor, cache: StateCache, batch: PagedBatch) -> Tensor:
        """The scan and its gated norm."""
