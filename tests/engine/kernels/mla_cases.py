"""Seeded latent attention, for any back end."""

from typing import NamedTuple

import torch

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, MlaSpec
from tailrace.engine.kernels.batches import paged_batch
from tests.engine.kernels.cases import attention_spec, exact_in_bfloat16, normal


class Shape(NamedTuple):
    heads: int
    nope_dim: int
    rotary_dim: int
    value_dim: int
    rank: int


ODD, MANY_HEADS, DEEPSEEK = Shape(5, 12, 6, 20, 44), Shape(70, 8, 16, 8, 16), Shape(16, 128, 64, 128, 512)


class LatentSequences:
    """Sequences of the given lengths, whose blocks are shuffled through a cache that earlier ones left full of NaN."""

    def __init__(self, backend, shape, lengths):
        heads, nope_dim, rotary_dim, value_dim, rank = shape
        self.backend, self.done = backend, [0] * len(lengths)
        self.spec = MlaSpec(
            backend.pack_heads(exact_in_bfloat16(heads, rank, nope_dim, seed=1) / 8),
            backend.pack_heads(exact_in_bfloat16(heads, value_dim, rank, seed=2) / 8),
            attention_spec((0,), rotary_dim, rotary_dim).rotary.to(backend.device),
            (1 + normal(rank, seed=3) / 4).to(backend.device),
            1e-6,
            (nope_dim + rotary_dim) ** -0.5,
        )
        self.widths = [heads * (nope_dim + rotary_dim), rank + rotary_dim]
        self.inputs = [exact_in_bfloat16(length, sum(self.widths), seed=seed) for seed, length in enumerate(lengths)]
        num_blocks = len(lengths) * -(-max(lengths) // TOKENS_PER_BLOCK)
        self.tables = normal(num_blocks).argsort().view(len(lengths), -1).tolist()
        self.cache = backend.new_latent_cache(num_blocks, rank + rotary_dim)
        self.fill(torch.full((num_blocks, 1, TOKENS_PER_BLOCK, rank + rotary_dim), torch.nan))

    def fill(self, contents):
        self.cache.write_blocks(torch.arange(len(contents), device=self.backend.device), 0, contents)

    def step(self, counts):
        """Run the next tokens of each sequence together; return each one's outputs."""
        spans = [range(done, done + count) for done, count in zip(self.done, counts, strict=True)]
        rows = torch.cat([each[span.start : span.stop] for each, span in zip(self.inputs, spans, strict=True)])
        queries, latents = rows.to(self.backend.device, self.backend.dtype).split(self.widths, dim=1)
        self.done, batch = [span.stop for span in spans], paged_batch(spans, self.tables, device=self.backend.device)
        outputs = self.backend.mla(queries.contiguous(), latents.contiguous(), self.spec, self.cache, batch)
        return outputs.float().cpu().split(counts)

    def run(self, next_count):
        """Step to the end, asking `next_count()` how many tokens to give each sequence."""
        steps = []
        while any(left := [len(each) - done for each, done in zip(self.inputs, self.done, strict=True)]):
            steps.append(self.step([min(count, next_count()) for count in left]))
        return torch.cat([torch.cat(outputs) for outputs in zip(*steps, strict=True)])
