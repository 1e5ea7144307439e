"""The embeddings and the head. Each rank holds the rows of a range of tokens."""

from functools import partial

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import Weight
from tailrace.engine.layers.linear import lora_for
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.lora import EmbeddingLora
from tailrace.engine.layers.sharding import TILE_WIDTH, as_index, split


class Embeddings:
    """A row for each token, times `scale`."""

    def __init__(self, loader: Loader, vocab_size: int, width: int, scale: float = 1.0) -> None:
        self._backend, self._group = loader.backend, loader.group
        self.ranges = split(vocab_size, self._group.size, "tokens", preferred=TILE_WIDTH)
        self._own = self.ranges[self._group.rank]
        self._scale = torch.tensor(scale, dtype=self._backend.dtype).item()  # transformers rounds it too
        self.matrix = self._backend.pack_vocabulary(loader.matrix((vocab_size, width))[as_index(self._own)])
        self.lora: EmbeddingLora | None = None

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            rows = self._backend.embed(token_ids, self.matrix)
        else:
            # Each rank gives zeros for the tokens of the others, so the sum over ranks has every row once.
            nearest = token_ids.clamp(self._own.start, self._own.stop - 1)
            rows = self._backend.embed(nearest - self._own.start, self.matrix)
            rows.copy_(self._group.all_reduce(rows.masked_fill_((nearest != token_ids)[:, None], 0)))
        if self.lora:
            self.lora.add(rows, token_ids)
        return rows if self._scale == 1 else rows.mul_(self._scale)


class Vocabulary:
    """From token ids to hidden states, and back to logits. When they are tied, both use one matrix."""

    def __init__(
        self, table: Loader, head: Loader, vocab_size: int, hidden_size: int, *, tied: bool, scale: float = 1.0
    ) -> None:
        self._backend, shape = table.backend, (vocab_size, hidden_size)
        stored = [loader for loader in (table, head) if loader.is_stored()] or [table]
        # As in transformers, a checkpoint that holds two different matrices is not tied after all.
        tied = tied and (len(stored) == 1 or _are_same_floats(table.matrix(shape), head.matrix(shape)))
        self.embed = Embeddings(stored[0] if tied else table, *shape, scale)
        self.ranges, self.embeddings = self.embed.ranges, self.embed.matrix
        self.head = self.embeddings if tied else Embeddings(head, *shape).matrix
        own = self.ranges[head.group.rank]
        self._head_lora = lora_for(hidden_size, range(hidden_size), (head, vocab_size, own))
        if slots := table.lora:  # an adapter changes the two apart, even where they are tied
            self.embed.lora = EmbeddingLora(slots, table.module, *shape)
            for loader in (table, head):
                slots.base_weights[loader.module] = partial((stored[0] if tied else loader).floats, shape)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._backend.logits(hidden, self.head)
        return self._head_lora.add(logits, hidden) if self._head_lora else logits


def _are_same_floats(first: Weight, second: Weight) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
