"""Multi-head latent attention. A rank holds some heads; every rank computes and caches the whole latent."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, MlaSpec, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import column_parallel, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import split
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

        def features(per_head: int) -> range:
            return range(own.start * per_head, own.stop * per_head)

        def read_heads(name: str, per_head: int, inputs: int) -> Tensor:
            weight = loader.at(name).matrix((num_heads * per_head, inputs), outputs=features(per_head))
            return weight.reshape(len(own), per_head, inputs)

        def in_halves(outputs: int) -> list[int]:
            """Reordering the rotated outputs of queries and keys alike changes no score, and suits the kernels."""
            fixed, turned = range(outputs - rotary_dim), range(outputs - rotary_dim, outputs)
            return [*fixed, *turned[::2], *turned[1::2]] if interleaved else [*fixed, *turned]

        self._query_latent = None
        if query_rank:
            down = column_parallel(norm.size, (loader.at("q_a_proj"), query_rank, range(query_rank)), bias=bias)
            self._query_latent = down, RmsNorm(loader.at("q_a_layernorm"), query_rank, INNER_NORM_EPS)
        query = read_heads("q_b_proj" if query_rank else "q_proj", nope_dim + rotary_dim, query_rank or norm.size)
        self._query = self.backend.pack(query[:, in_halves(nope_dim + rotary_dim)].flatten(0, 1))

        latent, size = loader.at("kv_a_proj_with_mqa"), kv_rank + rotary_dim
        order = torch.tensor(in_halves(size))
        latent_bias = latent.tensor("bias", size)[order] if bias else None
        self._latent = self.backend.pack(latent.matrix((size, norm.size))[order], latent_bias)

        keys, values = read_heads("kv_b_proj", nope_dim + value_dim, kv_rank).split([nope_dim, value_dim], dim=1)
        to_latent, from_latent = self.backend.pack_heads(keys.mT), self.backend.pack_heads(values)
        norm_weight = loader.at("kv_a_layernorm").vector("weight", kv_rank)
        self._spec = MlaSpec(to_latent, from_latent, rotary, norm_weight, INNER_NORM_EPS, scale)
        self._output = row_parallel(loader.at("o_proj"), num_heads * value_dim, features(value_dim), norm.size, bias)
        self.cache_spec = Latent(size)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        x = source = self.norm(residual, update)
        if self._query_latent:
            down, norm = self._query_latent
            source = norm(self.backend.linear(x, down))
        queries, latents = self.backend.linear(source, self._query), self.backend.linear(x, self._latent)
        x = self.backend.mla(queries, latents, self._spec, cache, batch)
        return self.all_reduce(self.backend.linear(x, self._output))
