"""Quantized weights and the FP8 cache on CUDA, whether interpreted or on a GPU. A subclass gives the `backend`."""

from dataclasses import replace

import pytest
import torch

from tailrace.engine.kernels.experts import ExpertsSpec, ExpertWeights
from tailrace.engine.kernels.plain import PlainBackend, PlainMatrix, QuantizedMatrix
from tests.engine.kernels.cases import FP8_TWIN, TWIN, Sequences, attention_spec, normal, relative_error, with_fp8_cache
from tests.engine.kernels.cuda.agreement import TOLERANCE, OnDevice, moved, placed, pretend_multiprocessors, rounded
from tests.engine.kernels.cuda.invariance import assert_same_in_any_batch
from tests.engine.kernels.mla_cases import ODD, LatentSequences
from tests.engine.kernels.quantized_cases import BITS_ON_DISK, KINDS, every_kind, pack_experts, product

FP8_ERROR = 0.06  # of activations that are rounded to it once or twice


def assert_close(backend, found, expected, tolerance=None):
    assert relative_error(found.float().cpu().flatten(), expected.flatten()) < (tolerance or TOLERANCE[backend.dtype])


def pretend_fp8(backend, has_fp8):
    if has_fp8 and (backend.dtype.itemsize != 2 or (backend.device.type == "cuda" and not backend.gpu.has_fp8)):
        pytest.skip("needs products in FP8")
    backend.gpu = replace(backend.gpu, has_fp8=has_fp8)


def choices(tokens):
    return normal(tokens, 6).argsort()[:, :2].int(), normal(tokens, 2)


class Quantized:
    @every_kind
    def test_products_ragged_gated_and_split(self, backend, draw):
        pretend_fp8(backend, False)
        for rows, outputs, inputs, gated in [(1, 70, 202, False), (17, 20, 128, True), (2, 8, 1040, True)]:
            x = rounded(backend, rows, inputs)
            ours, theirs = (product(each, draw, outputs, inputs, gated) for each in (backend, TWIN))
            assert_close(backend, ours(moved(backend, x)), theirs(x))

    @every_kind
    def test_the_twin_can_stand_in_for_a_kernel(self, backend, draw):
        weight, x = draw(20, 202), rounded(backend, 3, 202)
        matrix, twin = backend.pack(weight), PlainBackend(backend.device, backend.dtype)
        assert torch.equal(matrix.weight[0].expand().cpu(), weight.expand())
        assert_close(backend, twin.linear(moved(backend, x), matrix), x @ weight.expand().T)
        assert_close(
            backend, backend.embed(torch.tensor([7, 0], device=backend.device), matrix), weight.expand()[[7, 0]]
        )

    @pytest.mark.parametrize(("name", "bits"), BITS_ON_DISK.items())
    def test_a_weight_takes_little_more_memory_than_disk(self, backend, name, bits):
        parts = backend.pack(KINDS[name](64, 1024)).weight.rows.by_output.values()
        assert sum(part.untyped_storage().nbytes() for part in parts) < 1.15 * 64 * 1024 * bits / 8

    @pytest.mark.parametrize(
        ("name", "tokens", "has_fp8"),
        [
            ("mxfp4", 1, False),
            ("nvfp4", 5, False),
            ("int4 with zeros, reordered", 5, False),
            ("fp8 in blocks", 5, True),
        ],
    )
    def test_experts(self, backend, name, tokens, has_fp8):
        pretend_fp8(backend, has_fp8)
        x = rounded(backend, tokens, 330)
        found = backend.moe(moved(backend, x), pack_experts(backend, name), *placed(backend, choices(tokens)))
        assert_close(backend, found, TWIN.moe(x, pack_experts(TWIN, name), *choices(tokens)), has_fp8 and FP8_ERROR)

    @pytest.mark.parametrize("name", ["fp8", "fp8 in blocks"])
    @pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 20, 1100), (21, 40, 202), (21, 128, 512)])
    def test_fp8_activations_in_the_tile_and_in_the_library(self, backend, name, rows, outputs, inputs):
        pretend_fp8(backend, True)
        weight, bias = KINDS[name](outputs, inputs), rounded(backend, outputs)
        if weight.group_size == 128:
            weight.scales[:] = weight.scales[0].clone()
        x = rounded(backend, rows, inputs) * 2.0 ** (torch.arange(rows)[:, None] % 5 - 2)
        matrix = backend.pack(weight, bias)
        if backend.device.type == "cpu":
            assert (matrix.library_scales is not None) == (outputs == 128)
        error = relative_error(backend.linear(moved(backend, x), matrix).float().cpu(), x @ weight.expand().T + bias)
        assert 0.01 < error < FP8_ERROR

    def test_nan_survives_an_fp8_weight_and_an_fp8_cache(self, backend):
        pretend_fp8(backend, False)
        weight, x = KINDS["fp8"](16, 32), moved(backend, normal(2, 32))
        weight.codes.view(torch.uint8)[3, 5] = 0xFF
        assert backend.linear(x, backend.pack(weight)).isnan().all(0).nonzero().tolist() == [[3]]
        sequences = Sequences(OnDevice(with_fp8_cache(backend)), attention_spec((0,), 16), [1])
        sequences.qkv[0][0, -1] = torch.nan
        assert sequences.step([1])[0].isnan().any()

    def test_scales_that_differ_within_a_block_do_not_go_to_the_library(self, backend):
        pretend_fp8(backend, True)
        assert backend.pack(KINDS["fp8 in blocks"](128, 512)).library_scales is None

    @pytest.mark.parametrize("name", ["nvfp4", "fp8 in blocks"])
    def test_the_same_bits_in_any_batch(self, backend, name):
        backend.is_batch_invariant = True
        if backend.device.type == "cpu":
            pretend_fp8(backend, backend.dtype.itemsize == 2)
        matrix, x = backend.pack(KINDS[name](16, 1024)), moved(backend, normal(70, 1024))
        assert_same_in_any_batch(lambda x: backend.logits(x, matrix), x, sizes=(1, 17))

    def test_quantizing_while_loading_spares_the_vocabulary_and_routers(self, backend):
        backend = type(backend)(backend.device, backend.dtype, to_fp8=True)
        weight, x = rounded(backend, 32, 32) / 8, rounded(backend, 2, 32, seed=1)
        matrix = backend.pack(weight)
        assert isinstance(matrix, QuantizedMatrix)
        assert_close(backend, backend.linear(moved(backend, x), matrix), x @ weight.T, FP8_ERROR)
        for spared in (backend.pack_vocabulary(weight), backend.pack_router(weight), backend.pack_heads(weight[None])):
            assert isinstance(spared, PlainMatrix)
        ours, theirs = (
            each.pack_experts(
                ExpertsSpec(range(6), 32, 32), lambda number: ExpertWeights(weight, weight.T, weight.roll(number))
            )
            for each in (backend, TWIN)
        )
        found = backend.moe(moved(backend, x), ours, *placed(backend, choices(2)))
        assert ours.up.rows.codes.itemsize == 1
        assert_close(backend, found, TWIN.moe(x, theirs, *choices(2)), 2 * FP8_ERROR)

    @pytest.mark.parametrize("is_batch_invariant", [False, True])
    @pytest.mark.parametrize("cap", [None, 2.0])
    def test_attention_over_an_fp8_cache(self, backend, cap, is_batch_invariant):
        backend.is_batch_invariant, scales = is_batch_invariant, torch.tensor([[0.013, 0.4], [3.0, 0.02]])
        spec = replace(attention_spec((0, 1, 1), 22, rotary_dim=10), cache_scales=scales, logit_cap=cap)
        ours, theirs = (Sequences(each, spec, [40, 2]) for each in (OnDevice(with_fp8_cache(backend)), FP8_TWIN))
        ours.qkv = theirs.qkv = [each.to(backend.dtype).float() for each in ours.qkv]
        theirs.step([35, 0])
        ours.done = theirs.done
        ours.cache.keys.copy_(theirs.cache.keys), ours.cache.values.copy_(theirs.cache.values)
        for counts, num_multiprocessors in [([4, 1], 1), ([1, 1], 40)]:
            pretend_multiprocessors(backend, num_multiprocessors)
            assert_close(backend, torch.cat(ours.step(counts)), torch.cat(theirs.step(counts)), 0.02)
        assert torch.equal(ours.cache.values.float().cpu(), theirs.cache.values.float())

    def test_latent_attention_over_an_fp8_cache(self, backend):
        ours, theirs = (LatentSequences(each, ODD, [6, 2]) for each in (with_fp8_cache(backend), FP8_TWIN))
        for each in (ours, theirs):
            each.spec = replace(each.spec, cache_scale=0.03)
        for counts, num_multiprocessors in [([5, 1], 1), ([1, 1], 40)]:
            pretend_multiprocessors(backend, num_multiprocessors)
            assert_close(backend, torch.cat(ours.step(counts)), torch.cat(theirs.step(counts)), 0.02)


def scaled_mm(x, weight, x_scales, weight_scales, out_dtype, use_fast_accum):
    """torch's, for a CPU. It takes only the layouts that ran on an H200."""
    (rows, inputs), outputs = x.shape, weight.shape[1]
    assert x.is_contiguous() and weight.T.is_contiguous() and x.itemsize == weight.itemsize == 1
    if use_fast_accum:
        assert (x_scales.shape, weight_scales.shape) == ((rows, 1), (1, outputs))
        assert x_scales.is_contiguous() and weight_scales.is_contiguous()
    else:
        assert (x_scales.shape, weight_scales.shape) == ((rows, inputs // 128), (inputs // 128, outputs // 128))
        assert x_scales.T.is_contiguous() and weight_scales.T.is_contiguous() and rows % 4 == inputs % 512 == 0
        x_scales = x_scales.repeat_interleave(128, dim=1)
        weight_scales = weight_scales.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
    return ((x.float() * x_scales) @ (weight.float() * weight_scales)).to(out_dtype)
