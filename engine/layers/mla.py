"""Multi-head latent attention. A rank holds some heads; every rank computes and caches the whole latent."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, MlaSpec, PagedBatch
from tailrace.engine.kernels.quantized import expanded
from tailrace.engine.layers.cache_scales import read_cache_scales
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, replicated, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import as_index, features, split
from tailrace.ipc.cache_spec import Latent

INNER_NORM_EPS = 1e-6  # the releases' own code does not pass rms_norm_eps to these two norms


class LatentHeads(NamedTuple):
    """Of one whole layer. A query or key is `nope_dim` elements that do not rotate, then the rotary table's."""

    num_heads: int
    nope_dim: int
    value_dim: int
    query_rank: int | None  # None if queries come straight from the hidden state
    kv_rank: int


class Mla(Layer):
    """With `interleaved`, the checkpoint's rotation turns neighbouring elements, instead of those a half apart."""

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        heads: LatentHeads,
        rotary: Tensor,
        scale: float,
        *,
        interleaved: bool,
        bias: bool = False,
    ) -> None:
        super().__init__(loader, norm)
        num_heads, nope_dim, value_dim, query_rank, kv_rank = heads
        own, rotary_dim = split(num_heads, self.group.size, "attention heads")[self.group.rank], rotary.shape[1]

        def in_halves(size: int, heads: range) -> Tensor:
            """Reordering the rotated outputs of queries and keys alike changes no score, and suits the kernels."""
            fixed, turned = range(size - rotary_dim), range(size - rotary_dim, size)
            order = [*fixed, *turned[::2], *turned[1::2]] if interleaved else [*fixed, *turned]
            return torch.tensor([head * size + output for head in heads for output in order])

        self._query_latent = None
        if query_rank:
            down = replicated(loader.at("q_a_proj"), norm.size, query_rank, bias)
            self._query_latent = down, RmsNorm(loader.at("q_a_layernorm"), query_rank, INNER_NORM_EPS)
        query, query_dim = loader.at("q_b_proj" if query_rank else "q_proj"), nope_dim + rotary_dim
        self._query = column_parallel(
            query_rank or norm.size, (query, num_heads * query_dim, in_halves(query_dim, own))
        )
        latent, size = loader.at("kv_a_proj_with_mqa"), kv_rank + rotary_dim
        self._latent = column_parallel(norm.size, (latent, size, in_halves(size, range(1))), bias=bias)

        # The keys' half is used transposed, where its scales would run the wrong way, so this matrix is expanded.
        kv_dim = nope_dim + value_dim
        own_kv = loader.at("kv_b_proj").matrix((num_heads * kv_dim, kv_rank))[as_index(features(own, kv_dim))]
        keys, values = expanded(own_kv).reshape(len(own), kv_dim, kv_rank).split([nope_dim, value_dim], dim=1)
        to_latent, from_latent = self.backend.pack_heads(keys.mT), self.backend.pack_heads(values)
        norm_weight = loader.at("kv_a_layernorm").vector("weight", kv_rank)
        scales = read_cache_scales(loader, 1)
        cache_scale = 1.0 if scales is None else float(scales[0, 0])  # tools calibrate a latent as a key
        self._spec = MlaSpec(to_latent, from_latent, rotary, norm_weight, INNER_NORM_EPS, scale, cache_scale)
        inputs = num_heads * value_dim, features(own, value_dim)
        self._output = row_parallel(loader.at("o_proj"), *inputs, norm.size, bias)
        self.cache_spec = Latent(size)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        x = source = self.norm(residual, update)
        if self._query_latent:
            down, norm = self._query_latent
            source = norm(down(x))
        queries, latents = self._query(source), self._latent(x)
        x = self.backend.mla(queries, latents, self._spec, cache, batch)
        return self.all_reduce(self._output(x))
