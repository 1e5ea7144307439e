import itertools

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.levels import runnable_levels
from tailrace.engine.kernels.plain import cut_logits
from tests.engine.kernels.cases import TWIN, every_level, ints, normal

every_backend = pytest.mark.parametrize(
    "backend", [TWIN, *(CpuBackend(level, 2) for level in runnable_levels())], ids=["plain", *runnable_levels()]
)
LAST_UNIFORM = 1 - 2**-24


def drawn(backend, row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The tokens drawn from one row by numbers spread evenly from 0 to just under 1."""
    uniform = torch.linspace(0, LAST_UNIFORM, 200)
    settings = [torch.tensor(float(temperature)), ints(top_k), torch.tensor(top_p), torch.tensor(min_p)]
    return backend.sample(row.expand(200, -1), *(each.expand(200) for each in settings), uniform).tolist()


def mixed_settings():
    grid = itertools.product([0.0, 0.3, 1.0, 5.0], [-1, 1, 7, 40, 10**6], [1e-6, 0.5, 0.95, 1.0], [0.0, 0.05])
    temperature, top_k, top_p, min_p = map(torch.tensor, zip(*grid, strict=True))
    return temperature, top_k.int(), top_p, min_p


@every_backend
def test_each_cut_keeps_what_it_should(backend):
    row = torch.tensor([0.0, 0.1, 0.4, 0.05, 0.3, 0.15, 0.0]).log()
    assert set(drawn(backend, row)) == {1, 2, 3, 4, 5}
    assert drawn(backend, row).count(2) == 80
    assert set(drawn(backend, row, top_k=3)) == {2, 4, 5}
    assert set(drawn(backend, row, top_p=0.69)) == {2, 4}
    assert set(drawn(backend, row, top_p=0.71)) == {2, 4, 5}
    assert set(drawn(backend, row, top_k=2, top_p=0.55)) == {2}  # of what top-k left
    assert set(drawn(backend, row, min_p=0.2)) == {1, 2, 4, 5}
    assert set(drawn(backend, row, min_p=1.0)) == {2}
    assert set(drawn(backend, row, temperature=1e-40)) == {2}
    assert set(drawn(backend, row, temperature=1e30, top_k=1)) == {2}


@every_backend
def test_ties_are_kept_together_and_greedy_takes_the_first(backend):
    row = torch.zeros(1000).index_fill(0, torch.tensor([300, 301, 999]), 20)
    assert set(drawn(backend, row, temperature=0)) == {300}
    assert set(drawn(backend, row, top_k=1)) == set(drawn(backend, row, top_p=0.01)) == {300, 301, 999}


@every_backend
@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_still_gives_an_id_in_range(backend, fill):
    for row in (torch.full((300,), fill), normal(300).index_fill(0, torch.tensor([7]), fill)):
        assert set(drawn(backend, row, top_k=5, top_p=0.9) + drawn(backend, row, temperature=0)) <= set(range(300))


@every_level
@pytest.mark.parametrize("vocabulary", [1, 37, 256, 5003])
def test_draws_match_the_twin(level, vocabulary):
    settings = mixed_settings()
    rows = len(settings[0])
    logits = normal(rows, vocabulary) * 3 + normal(rows, 1, seed=1) * 10
    logits[:, 1::5] = -torch.inf
    uniform = torch.rand(rows, generator=torch.Generator().manual_seed(0))
    untouched = logits.clone()
    found = CpuBackend(level, 2).sample(logits, *settings, uniform)
    assert torch.equal(found, TWIN.sample(logits, *settings, uniform))
    assert torch.equal(logits, untouched)


@every_level
@pytest.mark.parametrize("uniform", [0, LAST_UNIFORM])
def test_the_extreme_draws_are_kept_tokens(level, uniform):
    settings = mixed_settings()
    logits = normal(len(settings[0]), 3001) * 3
    found = CpuBackend(level, 2).sample(logits, *settings, torch.full_like(settings[0], uniform))
    assert cut_logits(logits, *settings).gather(1, found[:, None]).isfinite().all()


@every_level
@pytest.mark.parametrize("vocabulary", [2, 257, 49152])
def test_log_softmax_matches_the_twin_and_ignores_the_batch(level, vocabulary):
    backend, logits = CpuBackend(level, 2), normal(5, vocabulary) * 8
    logits[:, 1::3] = -torch.inf
    found = backend.log_softmax(logits)
    torch.testing.assert_close(found, TWIN.log_softmax(logits))
    assert torch.equal(backend.log_softmax(logits[3:4]), found[3:4])
