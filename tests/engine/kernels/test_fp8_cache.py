"""The CPU's attention over a cache in FP8."""

import itertools
from dataclasses import replace

import pytest
import torch

from tailrace.engine.kernels.caches import FP8, narrowed
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import (
    FP8_TWIN,
    TWIN,
    Sequences,
    attention_spec,
    every_level,
    normal,
    relative_error,
    with_fp8_cache,
)
from tests.engine.kernels.mla_cases import DEEPSEEK, ODD, LatentSequences

pytestmark = every_level
SCALES = torch.tensor([[0.013, 0.4], [3.0, 0.02]])
SPECS = {
    "grouped": attention_spec((0, 0, 0, 1, 1, 1), 64, rotary_dim=64),
    "scaled": replace(attention_spec((0, 1, 1), 22, rotary_dim=10, head_norm=True), cache_scales=SCALES),
    "window": replace(attention_spec((0, 1), 32, window=270), sinks=normal(2), logit_cap=3.0, cache_scales=SCALES),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_attention_matches_the_twin_with_the_same_bits_in_any_steps(level, spec):
    def run(backend, *counts):
        return Sequences(backend, spec, [600, 3, 40]).run(itertools.cycle(counts).__next__)

    found = run(with_fp8_cache(CpuBackend(level, 1)), 600)
    assert relative_error(found.flatten(), run(FP8_TWIN, 600).flatten()) < 0.005
    assert 0.01 < relative_error(found.flatten(), run(TWIN, 600).flatten()) < 0.06
    assert torch.equal(run(with_fp8_cache(CpuBackend(level, 3)), 1, 37, 5, 1, 100), found)


@pytest.mark.parametrize("shape", [ODD, DEEPSEEK], ids=["odd", "deepseek"])
def test_latent_attention_matches_the_twin_with_the_same_bits_in_any_steps(level, shape):
    def run(backend, *counts):
        sequences = LatentSequences(backend, shape, [70, 3])
        sequences.spec = replace(sequences.spec, cache_scale=0.03)
        return sequences.run(itertools.cycle(counts).__next__)

    found = run(with_fp8_cache(CpuBackend(level, 1)), 70)
    assert relative_error(found.flatten(), run(FP8_TWIN, 70).flatten()) < 0.01
    assert torch.equal(run(with_fp8_cache(CpuBackend(level, 3)), 1, 17, 5), found)


def test_every_value_is_rounded_as_torch_rounds_it_and_read_back_exactly(level):
    """A sequence of one token attends to its own value alone."""
    codes = torch.arange(127).byte().view(FP8).float()
    sizes = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, codes * 1.03, torch.tensor([449, 465, 1e9, 1e-9])])
    values = torch.cat([sizes, -sizes]).view(-1, 32)
    sequences = Sequences(with_fp8_cache(CpuBackend(level, 1)), attention_spec((0,), 32), [1] * len(values))
    sequences.qkv = list(torch.cat([torch.zeros(len(values), 64), values], dim=1).split(1))
    assert torch.equal(sequences.run(lambda: 1), narrowed(values, FP8).float())


def test_it_takes_half_the_memory_and_blocks_move_between_back_ends(level):
    backend = with_fp8_cache(CpuBackend(level, 1))
    assert 2 * backend.cache_bytes_per_token(3, 64) == CpuBackend(level, 1).cache_bytes_per_token(3, 64)
    assert 2 * backend.latent_bytes_per_token(576) == CpuBackend(level, 1).latent_bytes_per_token(576)
    blocks, contents = torch.tensor([2, 0]), narrowed(normal(2, 2, 16, 22), FP8)
    for cache in (backend.new_cache(3, 2, 22), FP8_TWIN.new_cache(3, 2, 22)):
        cache.write_blocks(blocks, 1, contents)
        assert torch.equal(cache.read_blocks(blocks, 1).float(), contents.float())
