"""Every kernel compiles for Ampere and Hopper, exactly as its launch asks, and keeps to registers. No GPU is needed."""

from dataclasses import replace

import pytest
import torch

from tailrace.engine.kernels.activation import GELU, GELU_TANH
from tailrace.engine.kernels.backend import SplitNorm
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.experts import ExpertsSpec, PlainExperts, Routing
from tests.engine.kernels.cases import ACTIVATIONS, attention_spec, ints, with_fp8_cache
from tests.engine.kernels.quantized_cases import KINDS, pack_experts

pytest.importorskip("triton")

from tests.engine.kernels.cuda.compiler import GPUS, assert_lean, backend_for, compiling

BACKEND = backend_for(90)
on_hopper_only = pytest.mark.parametrize("compiled", [90], indirect=True)


@pytest.fixture(params=GPUS, ids="sm_{}".format)
def compiled(request):
    """Launches compile and don't run. Their kernels gather here."""
    BACKEND.gpu = GPUS[request.param]
    with compiling(request.param) as kernels:
        yield kernels


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def heads(count, group):
    return tuple(head // group for head in range(count))


def attend(backend, spec, *steps):
    cache = backend.new_cache(1, spec.num_kv_heads, spec.head_dim)
    for lengths in steps:
        batch = paged_batch([range(length) for length in lengths], [[0] * 256] * len(lengths))
        backend.attention(empty(sum(lengths), spec.input_width), spec, cache, batch)


def test_attention_with_every_tile(compiled, tmp_path):
    attend(BACKEND, attention_spec(heads(32, 4), 128, 128, head_norm=True), [1], [1] * 256, [200], [2100])
    assert_lean(compiled, tmp_path)
    decode, *_, prefill = (kernel for kernel in compiled if kernel.name == "_attend")
    assert "cp.async" in prefill.asm["ptx"] and "cp.async" in decode.asm["ptx"]
    is_hopper = prefill.metadata.target.arch == 90
    assert ("wgmma" in prefill.asm["ptx"]) == prefill.metadata.launch_pdl == is_hopper


@pytest.mark.parametrize(
    "spec",
    [
        replace(attention_spec(heads(64, 8), 64, 64, window=128), sinks=torch.zeros(64), logit_cap=30.0, has_gate=True),
        replace(attention_spec(heads(16, 2), 256, 256, head_norm=True, window=1024), sees_ahead=True),
        attention_spec(heads(32, 8), 512, 128),
    ],
    ids=["64 with options", "256", "512"],
)
def test_attention_with_other_heads(compiled, spec, tmp_path):
    attend(BACKEND, spec, [2100] if spec.window else [1])
    assert_lean(compiled, tmp_path)


@on_hopper_only
def test_batch_invariant_attention_and_products(compiled, tmp_path):
    backend, matrix = backend_for(90, is_batch_invariant=True), BACKEND.pack(empty(256, 2048))
    attend(backend, attention_spec(heads(32, 4), 64, 64), [1], [200])
    backend.linear(empty(300, 2048), matrix), backend.gated_linear(empty(64, 2048), matrix, GELU_TANH)
    assert_lean(compiled, tmp_path)
    fused = [kernel.name for kernel in compiled if kernel.metadata.enable_fp_fusion]
    assert fused == ["_rotate_and_cache"]  # which has one variant for every batch


def test_routing_and_experts(compiled, tmp_path):
    spec = ExpertsSpec(range(8), 2880, 2880, ACTIVATIONS["clamped"], has_bias=True, num_elsewhere=24)
    experts = PlainExperts(spec, empty(8, 5760, 2880), empty(8, 2880, 2880), empty(8, 5760), empty(8, 2880))
    routing = Routing(4, "sigmoid", correction_bias=torch.zeros(32), num_groups=4, top_groups=2)
    for x in (empty(1, 2880), empty(300, 2880)):
        BACKEND.moe(x, experts, *BACKEND.route(x, BACKEND.pack_router(empty(32, 2880)), routing), x, empty(len(x), 1))
    assert {kernel.name for kernel in compiled} == {"_multiply_row", "_multiply", "_route", "_list_pairs", "_add_pairs"}
    assert_lean(compiled, tmp_path)


@pytest.mark.parametrize(
    ("name", "rows"), [("int4 with zeros", 1), ("nvfp4", 100), ("fp8 in blocks", 100), ("int8", 1)]
)
def test_quantized_products(compiled, name, rows, tmp_path):
    BACKEND.gated_linear(empty(rows, 1024), BACKEND.pack_gated(*(KINDS[name](40, 1024) for _ in range(2))))
    assert_lean(compiled, tmp_path)
    [product] = (kernel for kernel in compiled if kernel.name == "_multiply")
    assert (".e4m3.e4m3" in product.asm["ptx"]) == (name == "fp8 in blocks" and BACKEND.gpu.has_fp8)


@pytest.mark.parametrize("name", ["mxfp4", "int4 with zeros, reordered"])
def test_quantized_experts(compiled, name, tmp_path):
    BACKEND.moe(empty(40, 330), pack_experts(BACKEND, name), ints([[1, 2]] * 40), torch.ones(40, 2))
    assert_lean(compiled, tmp_path)


def test_attention_over_an_fp8_cache(compiled, tmp_path):
    backend = with_fp8_cache(backend_for(90))
    backend.gpu = BACKEND.gpu
    attend(backend, replace(attention_spec(heads(32, 4), 128, 128), cache_scales=torch.ones(8, 2)), [1], [2100])
    assert_lean(compiled, tmp_path)


def test_the_other_kernels(compiled, tmp_path):
    x, gains, matrix = empty(2, 8192), torch.zeros(8192), BACKEND.pack(empty(32, 8192))
    BACKEND.linear(x[:1], BACKEND.pack(matrix.weight, torch.zeros(32))), BACKEND.logits(x[:1], matrix)
    BACKEND.gated_linear(x[:1], matrix), BACKEND.gated_linear(x, matrix, GELU_TANH)
    BACKEND.rms_norm(x, gains, 1e-5), BACKEND.add_rms_norm(x, x, gains, 1e-5)
    BACKEND.layer_norm(x, x, gains, gains, 1e-12), BACKEND.activated_linear(x, matrix, GELU)
    norms = (SplitNorm(0, gains[:6144], range(6144), 6144, 1e-5),)
    BACKEND.split_rms_norm(x, BACKEND.sum_squares(x, norms), norms)
    logits = torch.zeros(1, 262144)
    BACKEND.sample(logits, torch.ones(1), ints([1]), *torch.ones(3, 1)), BACKEND.log_softmax(logits)
    assert len({kernel.name for kernel in compiled}) == 9
    assert_lean(compiled, tmp_path)
