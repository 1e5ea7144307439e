import pytest
import torch

from tailrace.engine.kernels.backend import SplitNorm
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import TWIN, every_level, normal

WIDTH = 301
NORMS = (
    SplitNorm(0, normal(100, seed=3), range(100), 300, 1e-6),
    SplitNorm(100, normal(70, seed=4), range(135, 170), 70, 0.1),
    SplitNorm(170, normal(9, seed=5), range(179, 179), 9, 0.1),  # another rank counts all of it
)
GAINS_AND_SHIFTS = normal(WIDTH, seed=6), normal(WIDTH, seed=7)
OPERATIONS = {
    "add": lambda backend, x, other: backend.add(x, other, 0.3),
    "multiply": lambda backend, x, other: backend.multiply(x, other),
    "multiply by a column": lambda backend, x, other: backend.multiply(x, backend.columns(other, 5, 6)),
    "soft cap": lambda backend, x, other: backend.soft_cap(x * other.abs().mul(3).round().exp2(), 30.0),
    "columns": lambda backend, x, other: backend.columns(x, 7, 290),
    "layer norm": lambda backend, x, other: backend.layer_norm(x + 3, None, *GAINS_AND_SHIFTS, 1e-12),
    "layer norm of a sum": lambda backend, x, other: backend.layer_norm(x, other, *GAINS_AND_SHIFTS, 0.1),
    "split norm": lambda backend, x, other: backend.split_rms_norm(x, backend.sum_squares(x, NORMS), NORMS),
}


@every_level
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_kernel_matches_the_twin_and_gives_a_row_the_same_bits_alone(level, operation):
    backend, x, other = CpuBackend(level, 2), normal(50, WIDTH), normal(50, WIDTH, seed=1)
    found = operation(backend, x.clone(), other)
    torch.testing.assert_close(found, operation(TWIN, x.clone(), other), atol=2e-5, rtol=1e-5)
    assert torch.equal(operation(backend, x[33:34].clone(), other[33:34]), found[33:34])


@every_level
def test_a_soft_cap_bounds_infinities_and_keeps_a_nan(level):
    found = CpuBackend(level, 1).soft_cap(torch.tensor([[-torch.inf, 0, torch.inf, torch.nan]]), 5.0)
    torch.testing.assert_close(found, torch.tensor([[-5, 0, 5, torch.nan]]), atol=0, rtol=0, equal_nan=True)


def test_columns_outside_the_rows_are_refused():
    backend, x = CpuBackend("portable", 1), normal(2, 150)
    with pytest.raises(ValueError, match="no columns 100 to 151"):
        backend.columns(x, 100, 151)
    with pytest.raises(ValueError, match="not among the 150"):
        backend.sum_squares(x, NORMS)
