"""The CPU's products with the weights of quantized checkpoints."""

from dataclasses import replace

import pytest
import torch

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.quantized import Weight8
from tests.engine.kernels.cases import TWIN, every_level, normal, relative_error
from tests.engine.kernels.quantized_cases import (
    BITS_ON_DISK,
    KINDS,
    eight_bits,
    every_kind,
    four_bits,
    integers,
    pack_experts,
    product,
)

pytestmark = every_level


def unrounded(rows, inputs):
    """Activations that lose nothing to rounding, whichever of them share a scale."""
    return integers(-1, 2, rows, inputs) * 2.0 ** integers(-2, 2, rows, 1)


@every_kind
@pytest.mark.parametrize("gated", [False, True])
def test_products_match_the_twin(level, draw, gated):
    backend = CpuBackend(level, 2)
    for outputs, inputs in [(5, 6), (16, 64), (33, 80), (100, 330), (64, 576)]:
        ours, twin = (product(each, draw, outputs, inputs, gated) for each in (backend, TWIN))
        for x, tolerance in [(unrounded(29, inputs), 3e-6), (normal(29, inputs), 0.02)]:
            assert relative_error(ours(x).flatten(), twin(x).flatten()) < tolerance


@every_kind
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(level, draw):
    x = normal(300, 1000)  # more than one band
    together = product(CpuBackend(level, 1), draw, 40, 1000, gated=True)(x)
    multiply = product(CpuBackend(level, 3), draw, 40, 1000, gated=True)
    for rows in [*range(1, 27), 150]:
        assert torch.equal(multiply(x[rows : 2 * rows]), together[rows : 2 * rows])


@pytest.mark.parametrize("draw", KINDS.values(), ids=KINDS)
def test_a_nan_stays_in_its_row_or_its_output(level, draw):
    backend, x, weight = CpuBackend(level, 1), normal(5, 200), draw(40, 200)
    clean = backend.linear(x, backend.pack(weight))
    x[2, 199], weight.scales[7, -1] = torch.nan, torch.nan
    clean[2], clean[:, 7] = torch.nan, torch.nan
    torch.testing.assert_close(backend.linear(x, backend.pack(weight)), clean, rtol=0, atol=0, equal_nan=True)


def test_every_fp8_code_keeps_its_value(level):
    codes = torch.arange(256).byte()[:, None].expand(-1, 4).view(FP8)
    backend, weight = CpuBackend(level, 1), Weight8(codes=codes, scales=torch.ones(256, 1), group_size=4, inputs=4)
    found = backend.linear(torch.eye(4), backend.pack(weight))
    torch.testing.assert_close(found, codes.float().T, rtol=0, atol=0, equal_nan=True)


def test_the_largest_sums_do_not_saturate(level):
    backend, x = CpuBackend(level, 1), torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    for weight, fill in [(eight_bits(16, 256), -128), (eight_bits(16, 256), 127), (four_bits(16, 256), 255)]:
        weight.codes.fill_(fill)
        torch.testing.assert_close(backend.linear(x, backend.pack(weight)), x @ weight.expand().T)


def test_scales_of_any_size_survive(level):
    backend, weight, x = CpuBackend(level, 1), KINDS["mxfp4"](4, 128), torch.eye(128)
    weight.scales[:] = 2.0 ** torch.tensor([[-60], [0], [0], [60]]) * 2.0 ** torch.tensor([0, -9, -18, -27])
    weight.scales[1] = 0
    torch.testing.assert_close(backend.linear(x, backend.pack(weight)), weight.expand().T, rtol=1e-6, atol=0)


def test_an_outlier_coarsens_only_its_own_group(level):
    backend, weight, x = CpuBackend(level, 1), eight_bits(32, 1024), normal(4, 1024)
    x[:, 0], weight.codes[:, :64] = 1e4, 0
    assert relative_error(backend.linear(x, backend.pack(weight)), x @ weight.expand().T) < 0.02


@pytest.mark.parametrize("draw", KINDS.values(), ids=KINDS)
def test_embeddings_come_out_of_a_quantized_table(level, draw):
    backend, weight, ids = CpuBackend(level, 2), draw(77, 200), torch.arange(76, -1, -1)
    torch.testing.assert_close(backend.embed(ids, backend.pack_vocabulary(weight)), weight.expand()[ids])


@pytest.mark.parametrize("draw", KINDS.values(), ids=KINDS)
def test_a_weight_may_have_any_strides(level, draw):
    backend, weight, x = CpuBackend(level, 1), draw(40, 256), normal(3, 256)
    transposed = replace(
        weight, **{name: each.T.contiguous().T for name, each in weight.by_output.items() if each.ndim == 2}
    )
    assert torch.equal(backend.linear(x, backend.pack(transposed)), backend.linear(x, backend.pack(weight)))


@pytest.mark.parametrize("name", [*KINDS, "int4 with zeros, reordered"])
def test_experts_match_the_twin_with_the_same_bits_in_any_batch(level, name):
    backend, x = CpuBackend(level, 2), normal(40, 330)
    experts, chosen, weights = pack_experts(backend, name), normal(40, 6).argsort()[:, :3].int(), normal(40, 3)
    together = backend.moe(x, experts, chosen, weights)
    expected = TWIN.moe(x, pack_experts(TWIN, name), chosen, weights)
    assert relative_error(together.flatten(), expected.flatten()) < 0.03
    for rows in (slice(0, 1), slice(5, 12)):
        assert torch.equal(backend.moe(x[rows], experts, chosen[rows], weights[rows]), together[rows])


@pytest.mark.parametrize(("name", "bits"), BITS_ON_DISK.items())
def test_a_weight_takes_little_more_memory_than_disk(level, name, bits):
    matrix = CpuBackend(level, 1).pack(KINDS[name](64, 1024))
    assert sum(part.nbytes for part in matrix.memory.values()) < 1.15 * 64 * 1024 * bits / 8


@pytest.mark.parametrize(("format", "tolerance", "bits"), [("int4", 0.1, 4.25), ("fp8", 0.035, 8.25)])
def test_weights_quantized_while_loading_are_close_and_small(level, format, tolerance, bits):
    """Inputs of very different sizes, as real models have, with weights that make up for them."""
    backend, sizes = CpuBackend(level, 2, format), 3 ** normal(1000).clamp(-1, 1)
    x, weight = normal(30, 1000, seed=1) * sizes, (normal(64, 1000, seed=2) / sizes).bfloat16().float()
    matrix = backend.pack(weight)
    together = backend.linear(x, matrix)
    assert relative_error(together.flatten(), (x @ weight.T).flatten()) < tolerance
    assert torch.equal(backend.linear(x[7:8], matrix), together[7:8])
    assert sum(part.nbytes for part in matrix.memory.values()) < 1.16 * weight.numel() * bits / 8


def test_int4_spares_the_few_rows_that_are_small_where_activations_are_large(level):
    """As the values' rows are, in a matrix that they share with queries and keys."""
    weight, x = normal(640, 128), normal(8, 128, seed=1)
    weight[:576, :2], weight[576:, :2], x[:, :2] = weight[:576, :2] * 3, weight[576:, :2] / 10, x[:, :2] * 30
    backend = CpuBackend(level, 1, "int4")
    assert relative_error(backend.linear(x, backend.pack(weight))[:, 576:], x @ weight[576:].T) < 0.25
