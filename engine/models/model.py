"""What a rank asks of a model. Every rank of a group makes the same calls, in the same order, with the same inputs."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend, LayerCache, PagedBatch
from tailrace.engine.layers.lora import LoraSlots
from tailrace.engine.layers.pooling import PoolingHead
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
    is_batch_invariant = True  # its own layers give a row the same bits in any batch, if the kernels do
    sparsity = 1.0  # a layer's experts over those that a token chooses
    tower: Tower | None = None
    pooling_head: PoolingHead | None = None  # if it embeds or scores, and generates nothing
    lora: LoraSlots | None = None  # with --enable-lora
    # LongRoPE turns every token of a longer sequence than this by other frequencies, whose rows follow this many in the
    # rotary table. So the scheduler computes a sequence again when it outgrows this length, as transformers does.
    short_context: int | None = None

    @property
    def has_logits(self) -> bool:
        return self.pooling_head is None or self.pooling_head.pooling.answer_tokens is not None

    def new_caches(self, num_blocks: int, num_state_slots: int = 1) -> list[LayerCache]:
        """One for each of `cache_specs`, all in one group. A server's come from `CacheLayout`."""
        return [self.new_cache(s, num_state_slots if isinstance(s, State) else num_blocks) for s in self.cache_specs]

    def new_cache(self, spec: CacheSpec, count: int) -> LayerCache:
        """With so many blocks, or slots. Slot 0 is one of them."""
        if isinstance(spec, State):
            return self.backend.new_state_cache(count, spec.sizes[self.group.rank])
        if isinstance(spec, Latent):
            return self.backend.new_latent_cache(count, spec.size)
        return self.backend.new_cache(count, *spec.shape(self.group.rank))

    def layer_bytes_per_token(self, spec: Full | Window | Latent, rank: int) -> int:
        if isinstance(spec, Latent):
            return self.backend.latent_bytes_per_token(spec.size)
        return self.backend.cache_bytes_per_token(*spec.shape(rank))

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """With every block kept, on the rank that has the most."""
        specs = [spec for spec in self.cache_specs if not isinstance(spec, State)]
        return max(sum(self.layer_bytes_per_token(spec, rank) for spec in specs) for rank in range(self.group.size))

    def kv_heads(self, spec: Full | Window | Latent) -> range:
        """Those that this rank holds of a layer. Neighbouring ranks may hold the same one, and all hold a latent."""
        return range(1) if isinstance(spec, Latent) else range(*spec.kv_heads[self.group.rank])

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
