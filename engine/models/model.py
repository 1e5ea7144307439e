"""What a rank asks of a model. Every rank of a group makes the same calls, in the same order, with the same inputs."""

from abc import ABC, abstractmethod

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.ipc.generation import Image


class Model(ABC):
    """One rank's shard of a model. Tensors are on the back end's device; call it under `torch.inference_mode`."""

    vocab_size: int
    vocab_ranges: list[range]  # each rank's shard of the vocabulary
    hidden_size: int
    num_kv_heads: int  # of the whole model
    kv_heads: range  # those that this rank holds; neighbours may hold the same one
    cache_bytes_per_token: int  # the largest over the ranks, so that all of them size their caches alike
    is_capturable: bool  # no host wait or data-dependent shape of its own, so it may go in a CUDA graph

    @abstractmethod
    def new_caches(self, num_blocks: int) -> list[LayerCache]:
        """One for each layer."""

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """`[tokens, hidden]`, whole on every rank, as a new tensor."""

    @abstractmethod
    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        """From embeddings, which it may overwrite, to the final norm's output."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[rows, this rank's vocabulary]`, from any rows of `forward`."""

    def split_image(self, image: Image) -> list[Image]:
        """The smallest parts, in order, that are worth embedding by themselves."""
        return [image]

    def embed_image(self, image: Image) -> Tensor:
        """`[len(image.positions), hidden]`, whole on every rank."""
        raise ValueError("this model does not take images")
