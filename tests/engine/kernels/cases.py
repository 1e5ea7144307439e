"""Seeded inputs for the kernels, and a paged cache to run sequences through."""

import pytest
import torch

from tailrace.engine.kernels import TOKENS_PER_BLOCK, AttentionSpec, HeadNorm
from tailrace.engine.kernels.activation import GELU, GELU_TANH, RELU2, SILU, Activation
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.cpu.levels import runnable_levels
from tailrace.engine.kernels.plain import PlainBackend

TWIN = PlainBackend(torch.device("cpu"), torch.float32)
ACTIVATIONS = {"silu": SILU, "gelu": GELU_TANH, "relu2": RELU2, "clamped": Activation("silu", 1.702, 1.5, 1.0)}
ACTIVATIONS["exact gelu"] = GELU
every_level = pytest.mark.parametrize("level", runnable_levels())


def with_fp8_cache(backend):
    backend.cache_dtype = FP8
    return backend


FP8_TWIN = with_fp8_cache(PlainBackend(torch.device("cpu"), torch.float32))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact_in_bfloat16(*shape, seed=0):
    return normal(*shape, seed=seed).bfloat16().float()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def relative_error(found, expected):
    """Of the worst row."""
    assert found.shape == expected.shape and found.dtype == expected.dtype
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def attention_spec(kv_head_of, head_dim, rotary_dim=0, head_norm=False, window=None):
    angles = torch.arange(2048)[:, None] * 0.7 ** torch.arange(rotary_dim // 2)
    return AttentionSpec(
        kv_head_of,
        head_dim,
        head_dim**-0.5,
        torch.cat([angles.cos(), angles.sin()], dim=1) if rotary_dim else None,
        HeadNorm(1 + normal(head_dim, seed=1) / 4, 1 + normal(head_dim, seed=2) / 4, 1e-5) if head_norm else None,
        window,
    )


class Sequences:
    """Seeded sequences of the given lengths, whose blocks are shuffled through one cache."""

    def __init__(self, backend, spec, lengths):
        self.backend, self.spec = backend, spec
        self.qkv = [normal(length, spec.input_width, seed=seed) for seed, length in enumerate(lengths)]
        self.done = [0] * len(lengths)
        num_blocks = len(lengths) * -(-max(lengths) // TOKENS_PER_BLOCK)
        self.tables = normal(num_blocks).argsort().int().view(len(lengths), -1)
        self.cache = backend.new_cache(num_blocks, spec.num_kv_heads, spec.head_dim)

    def batch(self, counts):
        spans = [range(done, done + count) for done, count in zip(self.done, counts, strict=True)]
        return paged_batch(spans, self.tables.tolist())

    def step(self, counts):
        """Run the next tokens of each sequence together; return each one's outputs."""
        batch = self.batch(counts)
        rows = [qkv[done : done + count] for qkv, done, count in zip(self.qkv, self.done, counts, strict=True)]
        self.done = batch.context_lengths.tolist()
        return self.backend.attention(torch.cat(rows), self.spec, self.cache, batch).split(counts)

    def run(self, next_count):
        """Step to the end, asking `next_count()` how many tokens to give each sequence."""
        steps = []
        while any(left := [len(qkv) - done for qkv, done in zip(self.qkv, self.done, strict=True)]):
            steps.append(self.step([min(count, next_count()) for count in left]))
        return torch.cat([torch.cat(outputs) for outputs in zip(*steps, strict=True)])
