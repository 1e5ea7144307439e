"""The decoder of every native family. Activations are whole on each rank; two sums a layer keep them so."""

from dataclasses import dataclass

from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import AttentionSpec, Backend, LayerCache, Matrix, PagedBatch
from tailrace.engine.models.config import DecoderConfig
from tailrace.engine.models.mlp import Experts, Mlp
from tailrace.engine.models.model import Model
from tailrace.engine.models.sharding import HeadShard


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Matrix
    attention: AttentionSpec
    output: Matrix
    mlp_norm: Tensor
    mlp: Mlp | Experts
    next_norm: Tensor  # the following layer's first norm, or the final one: it is fused with this layer's last sum


@dataclass(eq=False, repr=False)
class Decoder(Model):
    config: DecoderConfig
    backend: Backend
    group: RankGroup
    vocab_ranges: list[range]
    head_shards: list[HeadShard]
    embeddings: Matrix
    first_norm: Tensor
    layers: list[Layer]
    head: Matrix

    def __post_init__(self) -> None:
        config = self.config
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.num_kv_heads = config.num_kv_heads
        self.kv_heads = self.head_shards[self.group.rank].kv
        most = max(len(shard.kv) for shard in self.head_shards)
        self.cache_bytes_per_token = len(self.layers) * self.backend.cache_bytes_per_token(most, config.head_size)
        self.is_capturable = not any(isinstance(layer.mlp, Experts) for layer in self.layers)
        all_reduce = self.group.all_reduce
        self._all_reduce = (
            self.backend.replayed(all_reduce) if self.group.size > 1 and self.is_capturable else all_reduce
        )
        self._pass = self.backend.replayable(self._forward) if self.is_capturable else self._forward

    def new_caches(self, num_blocks: int) -> list[LayerCache]:
        return [self.backend.new_cache(num_blocks, len(self.kv_heads), self.config.head_size) for _ in self.layers]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.backend.embed(token_ids, self.embeddings)
        own = self.vocab_ranges[self.group.rank]
        nearest = token_ids.clamp(own.start, own.stop - 1)
        rows = self.backend.embed(nearest - own.start, self.embeddings)
        return rows.copy_(self.group.all_reduce(rows.masked_fill_((nearest != token_ids)[:, None], 0)))

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        return self._pass(hidden, batch, caches)

    def _forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        backend, all_reduce, eps = self.backend, self._all_reduce, self.config.rms_norm_eps
        x = backend.rms_norm(hidden, self.first_norm, eps)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = backend.attention(backend.linear(x, layer.qkv), layer.attention, cache, batch)
            x = backend.add_rms_norm(all_reduce(backend.linear(x, layer.output)), hidden, layer.mlp_norm, eps)
            x = backend.add_rms_norm(all_reduce(layer.mlp.forward(x, backend)), hidden, layer.next_norm, eps)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.logits(hidden, self.head)
