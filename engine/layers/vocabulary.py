"""The embeddings and the head. Each rank holds the rows of a range of tokens."""

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import Matrix
from tailrace.engine.layers.loader import Loader


class Vocabulary:
    """From token ids to hidden states, and back to logits. When they are tied, both use one matrix."""

    def __init__(self, embeddings: Loader, head: Loader, vocab_size: int, hidden_size: int, *, tied: bool) -> None:
        self._backend, self._group = embeddings.backend, embeddings.group
        self.ranges = embeddings.split(vocab_size, "tokens")
        self._own, shape = self.ranges[self._group.rank], (vocab_size, hidden_size)

        def pack(loader: Loader) -> Matrix:
            return self._backend.pack_vocabulary(loader.matrix(shape, outputs=self._own))

        stored = [loader for loader in (embeddings, head) if loader.is_stored()] or [embeddings]
        # As in transformers, a checkpoint that holds two different matrices is not tied after all.
        if tied and (len(stored) == 1 or torch.equal(embeddings.matrix(shape), head.matrix(shape))):
            self.embeddings = self.head = pack(stored[0])
        else:
            self.embeddings, self.head = pack(embeddings), pack(head)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._backend.embed(token_ids, self.embeddings)
        # Each rank gives zeros for the tokens of the others, so the sum over ranks has every row once.
        nearest = token_ids.clamp(self._own.start, self._own.stop - 1)
        rows = self._backend.embed(nearest - self._own.start, self.embeddings)
        return rows.copy_(self._group.all_reduce(rows.masked_fill_((nearest != token_ids)[:, None], 0)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._backend.logits(hidden, self.head)
