"""The check at start-up: every kernel runs on small seeded inputs, and must agree with plain torch on the same device.

It catches a broken compiler, driver or kernel. Its shapes are its own, not the model's.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, AttentionSpec, Backend, HeadNorm, PagedBatch
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.plain import PlainBackend

TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of a row's length
Results = Iterator[tuple[str, Tensor]]


@torch.inference_mode()
def check_against_twin(backend: Backend) -> None:
    twin = PlainBackend(backend.device, backend.dtype)
    for operations in (_products_and_norms, _attention, _sampling):
        for (name, found), (_, expected) in zip(operations(backend), operations(twin), strict=True):
            error = float(((found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())
            if not error <= (TOLERANCE[backend.dtype] if expected.is_floating_point() else 0):
                raise ArithmeticError(f"in the check at start-up, {name} differs from plain torch by {error:.2%}")


def _noise(backend: Backend, *shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device, backend.dtype)


def _products_and_norms(backend: Backend) -> Results:
    noise = partial(_noise, backend)
    x, residual, gains = noise(3, 2064), noise(3, 2064, seed=1), noise(2064, seed=2)
    matrix = backend.pack(noise(64, 2064, seed=3) / 45)
    yield "the product", backend.linear(x[:1], matrix)
    yield "the vocabulary's product", backend.logits(x[:1], matrix)
    yield "the gated product of one row", backend.gated_linear(x[:1], matrix)
    yield "the gated product", backend.gated_linear(x, matrix)
    yield "the norm", backend.rms_norm(x, gains, 1e-5)
    yield "the norm of a sum", backend.add_rms_norm(x, residual, gains, 1e-5)
    yield "the residual", residual


def _attention(backend: Backend) -> Results:
    noise, head_dim = partial(_noise, backend), 64
    angles = torch.arange(256.0)[:, None] * 0.7 ** torch.arange(head_dim // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(backend.device)
    head_norm = HeadNorm(1 + noise(head_dim, seed=1) / 4, 1 + noise(head_dim, seed=2) / 4, 1e-5)
    spec = AttentionSpec((0, 1, 1), head_dim, head_dim**-0.5, rotary, head_norm, window=100)
    cache = backend.new_cache(20, spec.num_kv_heads, head_dim)
    steps = {
        "attention over short prompts": [range(40), range(3)],
        "attention after a cached prefix": [range(40, 150), range(3, 7)],
        "attention in decoding": [range(150, 151), range(7, 8)],
    }
    for seed, (name, spans) in enumerate(steps.items()):
        qkv = noise(sum(map(len, spans)), (spec.num_heads + 2 * spec.num_kv_heads) * head_dim, seed=seed)
        yield name, backend.attention(qkv, spec, cache, _interleaved_batch(spans, backend.device))


def _interleaved_batch(spans: list[range], device: torch.device) -> PagedBatch:
    width = max(span[-1] for span in spans) // TOKENS_PER_BLOCK + 1
    tables = [[block * len(spans) + sequence for block in range(width)] for sequence in range(len(spans))]
    return paged_batch(spans, tables, device=device)


def _sampling(backend: Backend) -> Results:
    """A few tokens hold nearly all the mass, and every cut and draw falls far from where rounding could decide it."""
    logits = torch.full((5, 10_000), -30.0)
    logits[:, [7, 4100, 4200, 9000, 9999]] = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()
    rows = [(0, 0, 1, 0, 0.9), (1, 0, 1, 0, 0.52), (1, 3, 1, 0, 0.05), (1, 0, 0.6, 0, 0.95), (0.5, 0, 1, 0.3, 0.99)]
    temperature, top_k, top_p, min_p, uniform = torch.tensor(rows, device=backend.device).unbind(1)
    yield (
        "sampling",
        backend.sample(logits.to(backend.device), temperature, top_k.int(), top_p, min_p, uniform)[:, None],
    )
