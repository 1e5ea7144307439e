import random

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import TWIN, every_level, normal, relative_error
from tests.engine.kernels.mla_cases import DEEPSEEK, MANY_HEADS, ODD, LatentSequences

pytestmark = every_level


@pytest.mark.parametrize(("shape", "lengths"), [(ODD, [530, 1, 17]), (MANY_HEADS, [33, 16]), (DEEPSEEK, [20, 3])])
def test_latent_attention_matches_the_twin(level, shape, lengths):
    found, expected = (LatentSequences(each, shape, lengths).run(lambda: 200) for each in (CpuBackend(level, 2), TWIN))
    assert relative_error(found, expected) < 0.015  # the cache is bfloat16


@pytest.mark.parametrize(("shape", "lengths"), [(ODD, [600, 257, 40]), (MANY_HEADS, [270])])
def test_a_token_has_the_same_bits_however_it_is_batched_on_any_threads(level, shape, lengths):
    whole, dice = LatentSequences(CpuBackend(level, 1), shape, lengths).run(lambda: 1000), random.Random(0)
    pieces = LatentSequences(CpuBackend(level, 3), shape, lengths).run(lambda: dice.choice([0, 1, 1, 3, 7, 50]))
    assert torch.equal(pieces, whole)


def test_threads_that_share_a_long_context_in_several_rounds_change_no_bit(level):
    def last_token(threads):
        sequences = LatentSequences(CpuBackend(level, threads), ODD, [2048, 1800, 900])
        sequences.fill(normal(3 * 128, 1, 16, 50))
        sequences.done = [2047, 1799, 899]
        return torch.cat(sequences.step([1, 1, 1]))

    assert torch.equal(last_token(2), last_token(1))


def test_a_nan_stays_in_its_token(level):
    clean, dirty = (LatentSequences(CpuBackend(level, 1), ODD, [9]) for _ in range(2))
    dirty.inputs[0][5] = torch.nan
    [expected], [found] = clean.step([9]), dirty.step([9])
    assert found[5].isnan().all() and torch.equal(found[:5], expected[:5])


def test_the_cache_holds_the_latents_alone_and_gives_them_back(level):
    backend = CpuBackend(level, 1)
    assert backend.latent_bytes_per_token(576) == 2 * 576
    ours, twins = (LatentSequences(each, ODD, [32]) for each in (backend, TWIN))
    ours.step([32]), twins.step([32])
    found, expected = (each.cache.read_blocks(torch.tensor([1, 0]), 0) for each in (ours, twins))
    assert relative_error(found.float(), expected) < 0.004
    ours.cache.write_blocks(torch.tensor([0, 1]), 0, found)
    assert torch.equal(ours.cache.read_blocks(torch.tensor([0, 1]), 0), found)


def test_indices_are_checked(level):
    sequences = LatentSequences(CpuBackend(level, 1), ODD, [20])
    sequences.tables = [[0, 2]]
    with pytest.raises(IndexError, match="outside the cache"):
        sequences.step([20])
