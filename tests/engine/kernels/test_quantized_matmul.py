"""The CPU's products with the weights of quantized checkpoints."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights
from tailrace.engine.kernels.quantized import E2M1, INT4, Weight4, Weight8
from tests.engine.kernels.cases import TWIN, every_level, normal, relative_error

pytestmark = every_level
FP8 = torch.float8_e4m3fn


def integers(low, high, *shape, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def draw_scales(outputs, inputs, group, dtype, seed):
    return (normal(outputs, -(-inputs // group), seed=seed) / inputs**0.5).to(dtype)  # of both signs


def four_bits(outputs, inputs, seed=0, group=None, table=INT4, dtype=torch.float16, zeros=False, factors=False):
    scales = draw_scales(outputs, inputs, group or inputs, dtype, seed)
    return Weight4(
        codes=integers(0, 256, outputs, inputs // 2, seed=seed).byte(),
        scales=scales,
        group_size=group or inputs,
        inputs=inputs,
        table=table,
        zeros=integers(0, 16, *scales.shape, seed=seed + 1).byte() if zeros else None,
        output_scales=normal(outputs, seed=seed + 1) if factors else None,
    )


def eight_bits(outputs, inputs, seed=0, group=None, dtype=torch.int8):
    codes = integers(-128, 128, outputs, inputs, seed=seed).to(torch.int8)
    if dtype is FP8:
        codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)
    scales = draw_scales(outputs, inputs, group or inputs, torch.bfloat16, seed).float() / 16
    return Weight8(codes=codes, scales=scales, group_size=group or inputs, inputs=inputs)


def reordered(draw, outputs, inputs, seed=0, order_seed=0):
    """With more columns than inputs, as on a rank that holds parts of many groups."""
    order = integers(0, inputs, inputs + 48, seed=order_seed).int()
    return replace(draw(outputs, len(order), seed), inputs=inputs, order=order)


KINDS = {
    "int4": partial(four_bits, group=128),
    "int4 by channel": partial(four_bits, dtype=torch.float32),
    "int4 with zeros": partial(four_bits, group=32, zeros=True),
    "int4 in groups of 48": partial(four_bits, group=48, zeros=True),
    "mxfp4": partial(four_bits, group=32, table=E2M1, dtype=torch.bfloat16),
    "nvfp4": partial(four_bits, group=16, table=E2M1, dtype=torch.bfloat16, factors=True),
    "int8": eight_bits,
    "int8 in groups": partial(eight_bits, group=16),
    "fp8": partial(eight_bits, dtype=FP8),
    "fp8 in blocks": partial(eight_bits, group=128, dtype=FP8),
}
REORDERED = {f"{name}, reordered": partial(reordered, KINDS[name]) for name in ("int4 with zeros", "int8", "fp8")}
every_kind = pytest.mark.parametrize("draw", (KINDS | REORDERED).values(), ids=KINDS | REORDERED)


def product(backend, draw, outputs, inputs, gated):
    first, second, biases = draw(outputs, inputs, 1), draw(outputs, inputs, 2), normal(2, outputs)
    if gated:
        return partial(backend.gated_linear, matrix=backend.pack_gated(first, second, *biases))
    return partial(backend.linear, matrix=backend.pack(first, biases[0]))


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
    transposed = replace(weight, **{name: each.T.contiguous().T for name, each in weight.by_output.items() if each.ndim == 2})
    assert torch.equal(backend.linear(x, backend.pack(transposed)), backend.linear(x, backend.pack(weight)))


@pytest.mark.parametrize("name", [*KINDS, "int4 with zeros, reordered"])
def test_experts_match_the_twin_with_the_same_bits_in_any_batch(level, name):
    spec, draw = ExpertsSpec(range(1, 6), 48, 330, has_bias=True), KINDS[name.removesuffix(", reordered")]

    def read(number):
        first = partial(reordered, draw, order_seed=number) if name in REORDERED else draw
        weights = first(48, 330, 3 * number), first(48, 330, 3 * number + 1), draw(330, 48, 3 * number + 2)
        return ExpertWeights(*weights, *(normal(len(each), seed=number) for each in weights))

    backend, x = CpuBackend(level, 2), normal(40, 330)
    experts, chosen, weights = backend.pack_experts(spec, read), normal(40, 6).argsort()[:, :3].int(), normal(40, 3)
    together = backend.moe(x, experts, chosen, weights)
    expected = TWIN.moe(x, TWIN.pack_experts(spec, read), chosen, weights)
    assert relative_error(together.flatten(), expected.flatten()) < 0.03
    for rows in (slice(0, 1), slice(5, 12)):
        assert torch.equal(backend.moe(x[rows], experts, chosen[rows], weights[rows]), together[rows])


# With a scale of 16 bits, or of 8 in the FP4 formats, and a zero of 4.
BITS_ON_DISK = {"int4": 4 + 16 / 128, "int4 by channel": 4, "int4 with zeros": 4 + 20 / 32, "mxfp4": 4 + 8 / 32}
BITS_ON_DISK |= {"nvfp4": 4 + 8 / 16, "int8": 8, "fp8": 8, "fp8 in blocks": 8}


@pytest.mark.parametrize(("name", "bits"), BITS_ON_DISK.items())
def test_a_weight_takes_little_more_memory_than_disk(level, name, bits):
    matrix = CpuBackend(level, 1).pack(KINDS[name](64, 1024))
    assert sum(part.nbytes for part in matrix.memory.values()) < 1.15 * 64 * 1024 * bits / 8
