"""Steps on random tokens and caches that take a model through every variant of its kernels, at start-up.

So all of them are compiled before a request waits for one, and each is compared with its twin in the model's shapes.
"""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from tailrace.engine.kernels import TOKENS_PER_BLOCK, Backend, LayerCache, PagedBatch
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.models import Model
from tailrace.ipc.plans import blocks_for

# Kernels choose a tile by the number of tokens, and keep it over a range of numbers that holds one of these.
STEP_SIZES = (1, 4, 16, 64, 256, 1024, 4096)
_PREFIX = 640  # cached tokens: enough for a context to be split
_LONGEST_ROW = 200  # the twins' memory grows with the square of a row, and their time with the number of rows
_MAX_DRAWS = 257
_SOURCE_SLOT, _TARGET_SLOT = 1, 2


def check_kernels(model: Model, max_tokens: int, max_sequences: int, max_model_len: int) -> None:
    """Every rank of the model's group must call it, since the steps have collectives."""
    backend = model.backend
    if backend.checking is None:
        return
    longest = min(_LONGEST_ROW, max_model_len)
    prefix = min(_PREFIX, max_model_len - longest) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK
    steps = list(_steps(min(max_tokens, max_sequences * max_model_len), max_sequences, longest))
    num_blocks = blocks_for(prefix) + max(sum(map(blocks_for, lengths)) for lengths in steps)
    caches, random = model.new_caches(num_blocks, _TARGET_SLOT + 1), torch.Generator(backend.device).manual_seed(0)
    for cache in caches:
        _fill(cache, random)
    with backend.checking():
        for lengths in steps:
            token_ids = torch.randint(model.vocab_size, (sum(lengths),), generator=random, device=backend.device)
            hidden = model.forward(model.embed(token_ids), _batch(prefix, lengths, backend.device), caches)
            if model.has_logits:
                model.logits(hidden[:_MAX_DRAWS])
        if model.group.rank == 0:
            _sample(backend, model.vocab_size)


def _steps(max_tokens: int, max_sequences: int, longest: int) -> Iterator[list[int]]:
    """The lengths of each one's rows: decoding, then prompts."""
    for size in sorted({min(size, max_tokens, max_sequences) for size in STEP_SIZES[:5]}):
        yield [1] * size
    for size in sorted({min(size, max_tokens) for size in STEP_SIZES} - {1}):
        yield [min(longest, size - start) for start in range(0, size, longest)]


def _fill(cache: LayerCache, random: torch.Generator) -> None:
    parts = [cache.states[_SOURCE_SLOT]] if isinstance(cache, StateCache) else vars(cache).values()
    for part in parts:
        if isinstance(part, Tensor):
            part.copy_(torch.randn(part.shape, generator=random, device=part.device))


def _batch(prefix: int, lengths: list[int], device: torch.device) -> PagedBatch:
    """The sequences share a prefix and a state, and each has blocks of its own after those."""
    shared, free, width = list(range(blocks_for(prefix))), count(blocks_for(prefix)), blocks_for(max(lengths))
    tables = [
        shared + [next(free) if index < blocks_for(length) else 0 for index in range(width)] for length in lengths
    ]
    return paged_batch(
        [range(prefix, prefix + length) for length in lengths],
        tables,
        state_sources=[_SOURCE_SLOT] * len(lengths),
        state_targets=[0] * (sum(lengths) - 1) + [_TARGET_SLOT],
        device=device,
    )


def _sample(backend: Backend, vocab_size: int) -> None:
    """A few tokens hold nearly all the mass, and every cut and draw falls far from where rounding could decide it."""
    logits = torch.full((5, vocab_size), -30.0)
    logits[:, torch.linspace(0, vocab_size - 1, 5).long()] = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()
    rows = [(0, 0, 1, 0, 0.9), (1, 0, 1, 0, 0.52), (1, 3, 1, 0, 0.05), (1, 0, 0.6, 0, 0.95), (0.5, 0, 1, 0.3, 0.99)]
    temperature, top_k, top_p, min_p, uniform = torch.tensor(rows, device=backend.device).unbind(1)
    logits = logits.to(backend.device)
    backend.sample(logits, temperature, top_k.int(), top_p, min_p, uniform)
    backend.log_softmax(logits)
