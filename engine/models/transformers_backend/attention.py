"""Our paged attention, behind transformers' attention interface.

A step's tokens pass through the model as one flat sequence, and only attention knows where each sequence ends. The
n-th call of a forward pass uses the n-th cache. A survey at load time notes what each call asks for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, AttentionSpec, Backend, LayerCache, PagedBatch
from tailrace.engine.kernels.caches import BlockCache

PAGED, SURVEY = "tailrace", "tailrace_survey"
UNSUPPORTED_OPTIONS = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias in attention",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}

_handler: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


@dataclass(frozen=True, slots=True)
class AttentionCall:
    spec: AttentionSpec
    softcap: float | None


@dataclass(frozen=True, slots=True)
class Mask:
    """What a survey hands the model in place of a mask tensor."""

    window: int | None


@contextmanager
def handled_by(handler: Callable[..., Tensor]) -> Iterator[None]:
    """Not every model passes keyword arguments down to its attention, so the step goes around them."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@dataclass
class Survey:
    calls: list[AttentionCall] = field(default_factory=list)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any) -> Tensor:
        for option, feature in UNSUPPORTED_OPTIONS.items():
            if options.get(option) is not None:
                raise ValueError(f"it uses {feature}")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise ValueError("its attention is not causal")
        if isinstance(mask, Tensor):
            raise ValueError("it builds an attention mask of its own")
        if value.shape != key.shape:
            raise ValueError("its keys and values differ in size")
        _, num_heads, _, head_dim = query.shape
        kv_head_of = tuple(head * key.shape[1] // num_heads for head in range(num_heads))
        window = mask.window if isinstance(mask, Mask) else options.get("sliding_window")
        spec = AttentionSpec(kv_head_of, head_dim, options.get("scaling") or head_dim**-0.5, window=window)
        self.calls.append(AttentionCall(spec, options.get("softcap")))
        return torch.zeros_like(query).transpose(1, 2).contiguous()


@dataclass
class Step:
    backend: Backend
    batch: PagedBatch
    layers: Iterator[tuple[AttentionCall, LayerCache]]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any) -> Tensor:
        """From `[1, heads, tokens, head_dim]` to `[1, tokens, heads, head_dim]`."""
        call, cache = next(self.layers)
        qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
        output = self.backend.attention(qkv.to(self.backend.dtype).contiguous(), call.spec, cache, self.batch)
        if call.softcap:  # the kernels have no soft cap, so here they served only to fill the cache
            output = _attend_capped(query[0], call.spec, call.softcap, cache, self.batch).to(output.dtype)
        return output.reshape(1, len(qkv), call.spec.num_heads, call.spec.head_dim)


def _attend_capped(queries: Tensor, spec: AttentionSpec, cap: float, cache: LayerCache, batch: PagedBatch) -> Tensor:
    assert isinstance(cache, BlockCache)
    starts, outputs = batch.query_starts.tolist(), []
    for sequence, length in enumerate(batch.context_lengths.tolist()):
        own = queries[:, starts[sequence] : starts[sequence + 1]].float().unflatten(0, (spec.num_kv_heads, -1))
        oldest = max(length - own.shape[2] + 1 - (spec.window or length), 0)
        first, skipped = divmod(oldest, TOKENS_PER_BLOCK)
        blocks = batch.block_tables[cache.group][sequence, first : -(-length // TOKENS_PER_BLOCK)].long()
        stored = torch.stack([cache.read_blocks(blocks, head) for head in range(spec.num_kv_heads)]).float()
        keys, values = (part.flatten(1, 2)[:, None, skipped : skipped + length - oldest] for part in stored.unbind(2))
        tokens = torch.arange(oldest, length, device=queries.device)
        age = tokens[length - own.shape[2] - oldest :, None] - tokens
        scores = cap * torch.tanh(own @ keys.mT * (spec.scale / cap))
        scores.masked_fill_((age < 0) | (age >= (spec.window or length)), -torch.inf)
        outputs.append((scores.softmax(-1) @ values).flatten(0, 1).transpose(0, 1))
    return torch.cat(outputs)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    return _handler.get()(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(PAGED, _attend)  # with no mask function, transformers builds no mask
AttentionInterface.register(SURVEY, _attend)
AttentionMaskInterface.register(SURVEY, lambda local_size=None, **_: Mask(local_size))
