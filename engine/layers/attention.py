"""Grouped-query attention on the paged cache. A rank holds some query heads, and the KV heads that they read."""

from dataclasses import replace
from typing import NamedTuple, TypedDict, Unpack

from torch import Tensor

from tailrace.engine.kernels.backend import AttentionSpec, HeadNorm, LayerCache, PagedBatch
from tailrace.engine.layers.cache_scales import read_cache_scales
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import features, split_heads
from tailrace.ipc.cache_spec import Full, Window


class Heads(NamedTuple):
    """Of one whole layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int


class Options(TypedDict, total=False):
    """The fields of `AttentionSpec` that a family sets as they are. `scale` defaults to 1 / sqrt(head_dim)."""

    scale: float
    window: int | None
    is_chunked: bool
    sees_ahead: bool
    query_scales: Tensor | None
    logit_cap: float | None
    has_gate: bool  # `q_proj` holds each head's gates after its queries
    head_norm: HeadNorm | None  # for one that the checkpoint has no weights for; otherwise pass `qk_norm`


class Attention(Layer):
    """Reads `q_proj`, `k_proj`, `v_proj` and `o_proj`; with `qk_norm`, `q_norm` and `k_norm`; with `sinks`, `sinks`.

    `v_norm` adds a norm without weights on the values to those of `qk_norm`. With `cache_of` it projects no keys or
    values, and attends over those of that earlier layer.
    """

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        heads: Heads,
        rotary: Tensor | None,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        v_norm: bool = False,
        sinks: bool = False,
        cache_of: Layer | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(loader, norm)
        num_heads, num_kv_heads, head_dim = heads
        shards = split_heads(num_heads, num_kv_heads, self.group.size)
        own = shards[self.group.rank]
        if qk_norm:
            query_weight = norm.like(loader.at("q_norm"), head_dim).weight
            key_weight = query_weight if cache_of else norm.like(loader.at("k_norm"), head_dim).weight
            options["head_norm"] = HeadNorm(query_weight, key_weight, norm.eps, v_norm)
        own_sinks = loader.vector("sinks", num_heads)[own.queries.start : own.queries.stop].clone() if sinks else None
        scales = read_cache_scales(loader, num_kv_heads)
        if isinstance(cache_of, Attention):
            scales = cache_of._spec.cache_scales
        elif scales is not None:
            scales = scales[own.kv.start : own.kv.stop].to(self.backend.device, copy=True)
        spec = AttentionSpec(own.kv_head_of, head_dim, head_dim**-0.5, rotary, sinks=own_sinks, cache_scales=scales)
        self.rotary = rotary
        spec = replace(spec, writes_cache=cache_of is None, **options)
        self._spec: AttentionSpec = spec

        query_dim = (1 + spec.has_gate) * head_dim
        projections = [(loader.at("q_proj"), num_heads * query_dim, features(own.queries, query_dim))]
        self.cache_of = cache_of
        if spec.writes_cache:
            kv = num_kv_heads * head_dim, features(own.kv, head_dim)
            projections += [(loader.at("k_proj"), *kv), (loader.at("v_proj"), *kv)]
            kv_heads = tuple((shard.kv.start, shard.kv.stop) for shard in shards)
            self.cache_spec = Window(kv_heads, head_dim, spec.window) if spec.window else Full(kv_heads, head_dim)
        self._qkv = column_parallel(norm.size, *projections, bias=qkv_bias)
        inputs = num_heads * head_dim, features(own.queries, head_dim)
        self._output = row_parallel(loader.at("o_proj"), *inputs, norm.size, output_bias)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        x = self.backend.attention(self.project(self.norm(residual, update)), self._spec, cache, batch)
        return self.all_reduce(self._output(x))

    def project(self, x: Tensor) -> Tensor:
        """The `qkv` of `Backend.attention`."""
        return self._qkv(x)
