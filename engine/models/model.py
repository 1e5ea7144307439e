"""What a rank asks of a model. Every rank of a group makes the same calls, in the same order, with the same inputs."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend, LayerCache, PagedBatch
from tailrace.engine.models.vision.tower import Tower
from tailrace.ipc.cache_spec import CacheSpec, Full, Latent, State, Window
from tailrace.ipc.generation import Image


class Model(ABC):
    """One rank's shard of a model. Tensors are on the back end's device; call it under `torch.inference_mode`."""

    backend: Backend
    group: RankGroup
    vocab_size: int
    vocab_ranges: list[range]  # each rank's shard of the vocabulary
    hidden_size: int
    cache_specs: list[CacheSpec]  # one for each layer that has a cache, in order
    is_capturable: bool  # no host wait or data-dependent shape of its own, so it may go in a CUDA graph
    tower: Tower | None = None

    def new_caches(self, num_blocks: int, num_state_slots: int = 1) -> list[LayerCache]:
        """One for each of `cache_specs`, all in group 0. Slot 0 counts among the state slots."""
        return [self._new_cache(spec, num_blocks, num_state_slots) for spec in self.cache_specs]

    def _new_cache(self, spec: CacheSpec, num_blocks: int, num_state_slots: int) -> LayerCache:
        if isinstance(spec, State):
            return self.backend.new_state_cache(num_state_slots, spec.sizes[self.group.rank])
        if isinstance(spec, Latent):
            return self.backend.new_latent_cache(num_blocks, spec.size)
        return self.backend.new_cache(num_blocks, *_cache_shape(spec, self.group.rank))

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """The largest over the ranks, so that all of them size their caches alike."""
        latents = sum(self.backend.latent_bytes_per_token(s.size) for s in self.cache_specs if isinstance(s, Latent))
        return latents + max(
            sum(self.backend.cache_bytes_per_token(*_cache_shape(spec, rank)) for spec in self._kv_specs)
            for rank in range(self.group.size)
        )

    @property
    def _kv_specs(self) -> list[Full | Window]:
        return [spec for spec in self.cache_specs if isinstance(spec, Full | Window)]

    @cached_property
    def kv_heads(self) -> range:
        """Those that this rank holds in every layer. Neighbouring ranks may hold the same one."""
        first, *others = {spec.kv_heads for spec in self._kv_specs}
        if others:
            raise ValueError("this model's layers differ in their KV heads")
        return range(*first[self.group.rank])

    @cached_property
    def num_kv_heads(self) -> int:
        """Of the whole model."""
        return max(stop for spec in self._kv_specs for _, stop in spec.kv_heads)

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """`[tokens, hidden]`, whole on every rank, as a new tensor. More columns may follow, for a `StreamEdit`."""

    @abstractmethod
    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        """From embeddings, which it may overwrite, to the final norm's output."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[rows, this rank's vocabulary]`, from any rows of `forward`."""

    def split_image(self, image: Image) -> list[Image]:
        """The smallest parts, in order, that are worth embedding by themselves."""
        return self.tower.split(image) if self.tower else [image]

    def embed_image(self, image: Image) -> Tensor:
        """A row for each of `image.positions`, as wide as those of `embed`, and whole on every rank."""
        if self.tower is None:
            raise ValueError("this model does not take images")
        return self.tower.embed(image)


def _cache_shape(spec: Full | Window, rank: int) -> tuple[int, int]:
    """The number and the size of a rank's KV heads."""
    return len(range(*spec.kv_heads[rank])), spec.head_dim
