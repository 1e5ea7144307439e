"""A transformers model's embeddings and head on a back end. When they are tied, they share one matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.quantized import Weight
from tailrace.engine.models.packing import PackedLinear, Readers


class Vocabulary:
    """A matrix whose mean row is kept apart in float32, if packing may round it.

    GPT-2's rows share a large common part. Rounded along with it, its logprobs are off by 0.07; without, by 0.002.
    """

    def __init__(self, backend: Backend, weight: Weight, bias: Tensor | None = None) -> None:
        self._backend = backend
        self._mean: Tensor | None = None
        if isinstance(weight, Tensor) and weight.dtype != torch.bfloat16:
            mean = weight.mean(0)
            weight, self._mean = weight - mean, mean.to(backend.device, torch.float32)
        self._matrix = backend.pack_vocabulary(weight, bias)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self._backend.embed(token_ids, self._matrix)
        return rows if self._mean is None else rows.add_(self._mean)

    def logits(self, x: Tensor) -> Tensor:
        logits = self._backend.logits(x, self._matrix)
        # Not a matrix product, whose order of summing depends on the number of rows.
        return logits if self._mean is None else logits.add_((x * self._mean).sum(1, keepdim=True))


class PackedEmbedding(nn.Module):
    """Looks the rows up, then runs the original on a table of just those rows, since subclasses scale them."""

    def __init__(self, backend: Backend, vocabulary: Vocabulary, original: nn.Embedding) -> None:
        super().__init__()
        self._vocabulary, self._original = vocabulary, original
        original.padding_idx = None
        del original.weight
        self.weight = torch.empty(0, dtype=backend.dtype, device=backend.device)

    def forward(self, token_ids: Tensor) -> Tensor:
        self._original.weight = self._vocabulary.embed(token_ids.flatten())
        embedded: Tensor = self._original(torch.arange(token_ids.numel(), device=token_ids.device).view_as(token_ids))
        return embedded


def pack_vocabulary(causal_lm: Any, backend: Backend, quantized: Readers) -> int:
    """Returns its size."""
    table, head = causal_lm.get_input_embeddings(), causal_lm.get_output_embeddings()
    if not isinstance(table, nn.Embedding) or type(head) is not nn.Linear:
        raise ValueError("its embeddings are not a plain table and a linear head")
    read = next((read for name, read in quantized.items() if causal_lm.get_submodule(name) is head), None)
    outputs = Vocabulary(backend, read() if read else head.weight.data, getattr(head.bias, "data", None))
    inputs = outputs if table.weight is head.weight and not read else Vocabulary(backend, table.weight.data)
    _replace(causal_lm, head, PackedLinear(backend, outputs.logits))
    _replace(causal_lm, table, PackedEmbedding(backend, inputs, table))
    return len(head.weight)


def _replace(root: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for name in [name for name, module in root.named_modules(remove_duplicate=False) if module is old]:
        root.set_submodule(name, new)
