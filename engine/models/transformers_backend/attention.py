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
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tailrace.engine.kernels.backend import AttentionSpec, Backend, LayerCache, PagedBatch

PAGED, SURVEY = "tailrace", "tailrace_survey"
UNSUPPORTED_OPTIONS = {
    "sinks": "attention sinks of another kind than `s_aux`",
    "position_bias": "a position bias in attention",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}

_handler: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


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
    """Stands for attention in a trial pass, to learn each layer's spec and refuse what we cannot compute."""

    specs: list[AttentionSpec] = field(default_factory=list)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any) -> Tensor:
        for option, feature in UNSUPPORTED_OPTIONS.items():
            if options.get(option) is not None:
                raise ValueError(f"it uses {feature}")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise ValueError("its attention is not causal")
        if isinstance(mask, Tensor):
            raise ValueError("it builds an attention mask of its own")
        if value.shape[:3] != key.shape[:3] or value.shape[3] > key.shape[3]:
            raise ValueError("it has more or larger values than keys")
        _, num_heads, _, head_dim = query.shape
        kv_head_of = tuple(head * key.shape[1] // num_heads for head in range(num_heads))
        window = mask.window if isinstance(mask, Mask) else options.get("sliding_window")
        scale, cap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or None
        sinks = None if options.get("s_aux") is None else options["s_aux"].detach().float()
        self.specs.append(AttentionSpec(kv_head_of, head_dim, scale, window=window, logit_cap=cap, sinks=sinks))
        return query.new_zeros(1, query.shape[2], num_heads, value.shape[3])


@dataclass
class Step:
    """Stands for attention in one real pass. Each call is the next layer's."""

    backend: Backend
    batch: PagedBatch
    layers: Iterator[tuple[AttentionSpec, LayerCache]]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any) -> Tensor:
        """From `[1, heads, tokens, head_dim]` to `[1, tokens, heads, head_dim]`. Smaller values are padded."""
        (spec, cache), value_dim = next(self.layers), value.shape[3]
        if value_dim < spec.head_dim:
            value = functional.pad(value, (0, spec.head_dim - value_dim))
        qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
        output = self.backend.attention(qkv.to(self.backend.dtype).contiguous(), spec, cache, self.batch)
        return output.reshape(1, len(qkv), spec.num_heads, spec.head_dim)[..., :value_dim].contiguous()


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    return _handler.get()(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(PAGED, _attend)  # with no mask function, transformers builds no mask
AttentionInterface.register(SURVEY, _attend)
AttentionMaskInterface.register(SURVEY, lambda local_size=None, **_: Mask(local_size))
