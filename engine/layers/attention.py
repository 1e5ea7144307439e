"""Grouped-query attention on the paged cache. A rank holds some query heads, and the KV heads that they read."""

from typing import NamedTuple

from torch import Tensor

from tailrace.engine.kernels.backend import AttentionSpec, HeadNorm, LayerCache, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import split_heads
from tailrace.ipc.cache_spec import Full, Window


class Heads(NamedTuple):
    """Of one whole layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int


class Attention(Layer):
    """`qk_norm` norms each query and key head ahead of the rotation; `window` limits how far back a token sees."""

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        heads: Heads,
        rotary: Tensor | None,
        *,
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        super().__init__(loader, norm)
        num_heads, num_kv_heads, head_dim = heads
        shards = split_heads(num_heads, num_kv_heads, self.group.size)
        own = shards[self.group.rank]
        queries, kv = (range(share.start * head_dim, share.stop * head_dim) for share in (own.queries, own.kv))
        self._qkv = column_parallel(
            norm.size,
            (loader.at("q_proj"), num_heads * head_dim, queries),
            (loader.at("k_proj"), num_kv_heads * head_dim, kv),
            (loader.at("v_proj"), num_kv_heads * head_dim, kv),
            bias=qkv_bias,
        )
        self._output = row_parallel(loader.at("o_proj"), num_heads * head_dim, queries, norm.size, output_bias)
        head_norm = None
        if qk_norm:
            query_norm, key_norm = (RmsNorm(loader.at(name), head_dim, norm.eps) for name in ("q_norm", "k_norm"))
            head_norm = HeadNorm(query_norm.weight, key_norm.weight, norm.eps)
        self._spec = AttentionSpec(own.kv_head_of, head_dim, head_dim**-0.5, rotary, head_norm, window)
        kv_heads = tuple((shard.kv.start, shard.kv.stop) for shard in shards)
        self.cache_spec = Window(kv_heads, head_dim, window) if window else Full(kv_heads, head_dim)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        x = self.backend.linear(self.norm(residual, update), self._qkv)
        x = self.backend.attention(x, self._spec, cache, batch)
        return self.all_reduce(self.backend.linear(x, self._output))
