from dataclasses import replace

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights, Routing
from tests.engine.kernels.cases import ACTIVATIONS, TWIN, every_level, exact_in_bfloat16, normal, relative_error

pytestmark = every_level
both_precisions = pytest.mark.parametrize("format", ["bfloat16", "int8"])
NUM_EXPERTS = 21
CORRECTION = normal(NUM_EXPERTS, seed=7) / 4
ROUTINGS = {
    "softmax": Routing(3),
    "softmax as it is": Routing(NUM_EXPERTS, renormalize=False),
    "scaled by expert": Routing(4, expert_scales=normal(NUM_EXPERTS, seed=8)),
    "sigmoid": Routing(1, "sigmoid", renormalize=False),
    "corrected": Routing(5, "sigmoid", scale=2.5, correction_bias=CORRECTION),
    "grouped": Routing(5, "sigmoid", correction_bias=CORRECTION - 2, num_groups=7, top_groups=2),
}
SPECS = {
    "gated": ExpertsSpec(range(6), 40, 70),
    "biased": ExpertsSpec(range(6), 33, 300, ACTIVATIONS["clamped"], has_bias=True),
    "ungated": ExpertsSpec(range(6), 40, 70, ACTIVATIONS["relu2"], is_gated=False, has_bias=True),
}


def route(backend, routing, x):
    router = backend.pack_router(exact_in_bfloat16(NUM_EXPERTS, x.shape[1], seed=1) / 8, normal(NUM_EXPERTS, seed=2))
    return backend.route(x, router, routing)


def pack_experts(backend, spec):
    def read(number):
        shapes = (spec.width, spec.hidden_size), (spec.width, spec.hidden_size), (spec.hidden_size, spec.width)
        weights = [exact_in_bfloat16(*shape, seed=3 * number + i) / 8 for i, shape in enumerate(shapes)]
        biases = [normal(len(each), seed=number + i) if spec.has_bias else None for i, each in enumerate(weights)]
        expert = ExpertWeights(*weights, *biases)
        return expert if spec.is_gated else expert._replace(gate=None, gate_bias=None)

    return backend.pack_experts(spec, read)


def choices(tokens, top_k=3):
    weights, chosen = normal(tokens, 6, seed=1).softmax(-1).topk(top_k)
    return chosen.int(), weights


@both_precisions
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_matches_the_twin_and_is_never_quantized(level, format, routing):
    x = exact_in_bfloat16(50, 70)
    found, expected = (route(backend, routing, x) for backend in (CpuBackend(level, 2, format), TWIN))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, "sigmoid", num_groups=3, top_groups=2)])
def test_a_tie_goes_to_the_lower_expert(level, routing):
    for backend in (CpuBackend(level, 1), TWIN):
        chosen, _ = backend.route(torch.zeros(1, 8), backend.pack_router(normal(NUM_EXPERTS, 8)), routing)
        assert chosen.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_a_row_of_nans_still_gets_distinct_experts(level, routing):
    [chosen] = route(CpuBackend(level, 1), routing, torch.full((1, 8), torch.nan))[0].tolist()
    assert len(set(chosen) & set(range(NUM_EXPERTS))) == routing.top_k


@both_precisions
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_experts_match_the_twin(level, format, spec):
    x, shared, gate = exact_in_bfloat16(40, spec.hidden_size), normal(40, spec.hidden_size, seed=2), normal(40, 1)
    tolerance = 0.06 if format == "int8" else 0.01 if level == "avx512_bf16" else 1e-5
    for more in ((), (shared,), (shared, gate)):
        found, expected = (
            each.moe(x, pack_experts(each, spec), *choices(40), *more) for each in (CpuBackend(level, 2, format), TWIN)
        )
        assert relative_error(found, expected) < tolerance


def test_the_ranks_of_whole_experts_add_up_to_the_mixture(level):
    spec, x = SPECS["biased"], normal(9, 300)
    for backend in (CpuBackend(level, 2), TWIN):
        whole, *shares = (
            backend.moe(x, pack_experts(backend, replace(spec, own=own)), *choices(9))
            for own in (range(6), range(1), range(1, 4), range(4, 6))
        )
        assert relative_error(sum(shares), whole) < 1e-6


@both_precisions
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(level, format):
    spec, x, (chosen, weights) = ExpertsSpec(range(6), 20, 1000), normal(200, 1000), choices(200)  # several waves
    one, three = CpuBackend(level, 1, format), CpuBackend(level, 3, format)
    together, experts = one.moe(x, pack_experts(one, spec), chosen, weights), pack_experts(three, spec)
    for count in (0, 1, 2, 7, 30, 100):
        rows = slice(count, 2 * count)
        assert torch.equal(three.moe(x[rows], experts, chosen[rows], weights[rows]), together[rows])
