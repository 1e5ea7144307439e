"""What the CUDA kernels must share with their twin, whether interpreted or on a GPU. A subclass gives the `backend`."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tailrace.engine.kernels import TOKENS_PER_BLOCK, HeadNorm, PagedBatch
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.plain import cut_logits
from tests.engine.kernels.cases import TWIN, Sequences, attention_spec, ints, normal, relative_error

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
LAST_UNIFORM = 1 - 2**-24
SPECS = {
    "grouped": attention_spec((0, 0, 0, 0, 1, 1, 1, 1), 64, rotary_dim=64),
    "uneven": attention_spec((0, 1, 1, 1), 128, rotary_dim=128, head_norm=True),
    "no-rotary": attention_spec((0, 1), 96),
    "odd-sizes": attention_spec((0,) * 19, 22, rotary_dim=10, head_norm=True),
    "window": attention_spec((0, 0), 80, rotary_dim=80, window=19),
    "wide": attention_spec((0, 0), 256, rotary_dim=256, window=70),
}
# Prompts and more after a cached prefix, then drafts, then decoding with a sequence left out; whole, then split.
PREFIX = 120
STEPS = [([1, 2, 17], 1), ([0, 2, 3], 20), ([1, 0, 1], 1), ([0, 1, 1], 8)]


def moved(backend, tensor):
    return tensor.to(backend.device, backend.dtype)


def assert_agrees(backend, found, expected):
    assert relative_error(found.float().cpu(), expected) < TOLERANCE[backend.dtype]


def rounded(backend, *shape, seed=0):
    return normal(*shape, seed=seed).to(backend.dtype).float()


class OnDevice:
    """A back end's attention, for float32 inputs and results on the host."""

    def __init__(self, backend):
        self.backend, self.new_cache = backend, backend.new_cache

    def attention(self, qkv, spec, cache, batch):
        backend, device, norm = self.backend, self.backend.device, spec.head_norm
        spec = dataclasses.replace(
            spec,
            rotary=None if spec.rotary is None else spec.rotary.to(device),
            head_norm=norm and HeadNorm(moved(backend, norm.query_weight), moved(backend, norm.key_weight), norm.eps),
        )
        batch = PagedBatch(*tree_map_only(torch.Tensor, lambda column: column.to(device), dataclasses.astuple(batch)))
        return backend.attention(moved(backend, qkv), spec, cache, batch).float().cpu()


def draw(backend, logits, *settings):
    return backend.sample(*(each.to(backend.device) for each in (logits, *settings))).cpu()


def mixed_settings():
    grid = [
        (0.0, 0, 1.0, 0.0),
        *itertools.product([0.3, 5.0], [-1, 7, 10**6], [0.5, 1.0], [0.0]),
        (1.0, 40, 0.95, 0.05),
    ]
    temperature, top_k, top_p, min_p = map(torch.tensor, zip(*grid, (1.0, 0, 1e-9, 0.0), strict=True))
    return temperature, top_k.int(), top_p, min_p


class Arithmetic:
    @pytest.mark.parametrize("rows", [1, 3])
    @pytest.mark.parametrize(("outputs", "inputs", "has_bias"), [(7, 100, True), (16, 2064, False)])
    def test_products(self, backend, rows, outputs, inputs, has_bias):
        x = rounded(backend, rows, inputs)
        weights = [rounded(backend, outputs, inputs, seed=seed) / 32 for seed in (1, 2)]
        biases = [rounded(backend, outputs, seed=seed) if has_bias else None for seed in (3, 4)]
        ours, theirs = (each.pack(weights[0], biases[0]) for each in (backend, TWIN))
        assert_agrees(backend, backend.linear(moved(backend, x), ours), TWIN.linear(x, theirs))
        assert_agrees(backend, logits := backend.logits(moved(backend, x), ours), TWIN.logits(x, theirs))
        assert logits.dtype == torch.float32
        ours, theirs = (each.pack_gated(*weights, *biases) for each in (backend, TWIN))
        assert_agrees(backend, backend.gated_linear(moved(backend, x), ours), TWIN.gated_linear(x, theirs))

    def test_a_gate_wider_than_a_tile(self, backend):
        x, gate, up = rounded(backend, 2, 8), rounded(backend, 1100, 8, seed=1), rounded(backend, 1100, 8, seed=2)
        found = backend.gated_linear(moved(backend, x), backend.pack_gated(gate, up))
        assert_agrees(backend, found, TWIN.gated_linear(x, TWIN.pack_gated(gate, up)))

    @pytest.mark.parametrize("width", [24, 576, 4096])
    def test_norms(self, backend, width):
        x, gains = rounded(backend, 3, width) * 512, rounded(backend, width, seed=1)  # the squares overflow float16
        residual = rounded(backend, 3, width, seed=2) * 512
        ours = [moved(backend, each).clone() for each in (x, residual, gains)]
        assert_agrees(backend, backend.rms_norm(ours[0], ours[2], 1e4), TWIN.rms_norm(x, gains, 1e4))
        assert_agrees(backend, backend.add_rms_norm(*ours, 1e-5), TWIN.add_rms_norm(x, residual, gains, 1e-5))
        assert_agrees(backend, ours[1], residual)

    @pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
    def test_attention_whole_and_split_over_a_cache_of_stale_nan(self, backend, spec):
        ours, theirs = (Sequences(each, spec, [2, 5, 142]) for each in (OnDevice(backend), TWIN))
        theirs.step([0, 0, PREFIX])
        ours.done = theirs.done
        for empty, filled in ((ours.cache.keys, theirs.cache.keys), (ours.cache.values, theirs.cache.values)):
            empty.copy_(filled.masked_fill((filled == 0).all(-1, keepdim=True), torch.nan))
        for counts, num_multiprocessors in STEPS:
            backend.num_multiprocessors = num_multiprocessors  # with many, contexts are split
            assert_agrees(backend, torch.cat(ours.step(counts)), torch.cat(theirs.step(counts)))
        for found, expected in zip(dataclasses.astuple(ours.cache), dataclasses.astuple(theirs.cache), strict=True):
            assert torch.equal(found.isnan().all(-1).cpu(), (expected == 0).all(-1))

    @pytest.mark.parametrize("num_multiprocessors", [1, 8])
    def test_drafts_as_sequences_of_one_token_see_each_other(self, backend, num_multiprocessors):
        backend.num_multiprocessors = num_multiprocessors
        ours, theirs = (Sequences(each, SPECS["grouped"], [68]) for each in (OnDevice(backend), TWIN))
        theirs.step([65])
        ours.cache.keys.copy_(theirs.cache.keys), ours.cache.values.copy_(theirs.cache.values)
        table = theirs.tables[0].tolist() + [2**30] * 9  # the rest is never followed
        apart = paged_batch([range(position, position + 1) for position in (65, 66, 67)], [table] * 3)
        found = ours.backend.attention(ours.qkv[0][65:], ours.spec, ours.cache, apart)
        assert_agrees(backend, found, theirs.step([3])[0])

    def test_blocks_beyond_two_to_the_31_elements(self, backend):
        spec = attention_spec((0,), 64)
        far = 2**31 // (TOKENS_PER_BLOCK * spec.head_dim) + 5
        if backend.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 2**33 * backend.dtype.itemsize:
            pytest.skip("needs more GPU memory")
        ours, theirs = (Sequences(each, spec, [20]) for each in (OnDevice(backend), TWIN))
        ours.cache, ours.tables = backend.new_cache(far + 2, 1, spec.head_dim), ours.tables + far
        for count in (3, 1):
            assert_agrees(backend, ours.step([count])[0], theirs.step([count])[0])
        assert ours.cache.values[int(ours.tables[0, 0])].any()


class Sampling:
    @pytest.mark.parametrize("vocabulary", [1, 8200])
    def test_draws_match_the_twin(self, backend, vocabulary):
        settings = mixed_settings()
        rows = len(settings[0])
        logits = normal(rows, vocabulary) * 3 + normal(rows, 1, seed=1) * 10
        logits[:, 1::5] = -torch.inf
        uniform = torch.rand(rows, generator=torch.Generator().manual_seed(0))
        assert torch.equal(draw(backend, logits, *settings, uniform), TWIN.sample(logits, *settings, uniform))

    @pytest.mark.parametrize("uniform", [0, LAST_UNIFORM])
    def test_the_extreme_draws_are_kept_tokens(self, backend, uniform):
        settings = [column[::3] for column in mixed_settings()]
        logits = normal(len(settings[0]), 4200) * 3
        logits[:, [0, -1]] = -torch.inf
        found = draw(backend, logits, *settings, torch.full_like(settings[0], uniform))
        assert cut_logits(logits, *settings).gather(1, found[:, None]).isfinite().all()

    @pytest.mark.parametrize(
        ("cuts", "expected"),
        [
            ((0, 0, 1, 0), [300] * 3),
            *((cuts, [300, 301, 4396]) for cuts in [(1, 1, 1, 0), (9, 0, 1e-4, 0), (9, 0, 1, 1)]),
        ],
    )
    def test_ties_are_kept_together_and_greedy_takes_the_first(self, backend, cuts, expected):
        logits = torch.zeros(3, 5000).index_fill(1, torch.tensor([300, 301, 4396]), 2)
        temperature, top_k, top_p, min_p = torch.tensor([cuts] * 3).float().unbind(1)
        found = draw(backend, logits, temperature, top_k.int(), top_p, min_p, torch.tensor([0.1, 0.5, 0.9]))
        assert found.tolist() == expected

    @pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, -1e30])
    def test_a_broken_row_still_gives_an_id_in_range(self, backend, fill):
        logits = torch.stack([torch.full((300,), fill), normal(300).index_fill(0, torch.tensor([7]), fill)] * 2)
        settings = torch.tensor([1.0, 1, 0, 0]), ints([5] * 4), *(torch.full((4,), each) for each in (0.9, 0.0, 0.5))
        assert set(draw(backend, logits, *settings).tolist()) <= set(range(300))
