"""What the CUDA kernels must share with their twin, whether interpreted or on a GPU. A subclass gives the `backend`."""

import itertools
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from tailrace.engine.kernels import TOKENS_PER_BLOCK, HeadNorm
from tailrace.engine.kernels.backend import SplitNorm
from tailrace.engine.kernels.plain import cut_logits
from tests.engine.kernels import test_experts as moe
from tests.engine.kernels.cases import ACTIVATIONS, TWIN, Sequences, attention_spec, ints, normal, relative_error

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
LAST_UNIFORM = 1 - 2**-24
SPECS = {
    "grouped": attention_spec((0, 0, 0, 0, 1, 1, 1, 1), 64, rotary_dim=64),
    "uneven": attention_spec((0, 1, 1, 1), 128, rotary_dim=128, head_norm=True),
    "no-rotary": attention_spec((0, 1), 96),
    "odd-sizes": attention_spec((0,) * 19, 22, rotary_dim=10, head_norm=True),
    "window": attention_spec((0, 0), 80, rotary_dim=80, window=19),
    "wide": attention_spec((0, 0), 256, rotary_dim=256, window=70),
    "sinks": replace(attention_spec((0, 0, 1), 64, rotary_dim=64, window=100), sinks=normal(3) + 2),
    "capped": replace(attention_spec((0, 0), 32), logit_cap=0.8, query_scales=1 + normal(2048).abs()),
    "chunked": replace(attention_spec((0, 0), 32, window=62), is_chunked=True),
    "gated": replace(attention_spec((0, 1, 1), 32, rotary_dim=8, head_norm=True), has_gate=True),
    "widest": replace(attention_spec((0, 0), 512, rotary_dim=128), head_norm=HeadNorm(*normal(2, 512), 1e-6, True)),
}
# Prompts and more after a cached prefix, then drafts, then decoding with a sequence left out; whole, then split.
PREFIX = 120
STEPS = [([1, 2, 17], 1), ([0, 2, 3], 20), ([1, 0, 1], 1), ([0, 1, 1], 8)]


def moved(backend, tensor):
    return tensor.to(backend.device, backend.dtype)


def placed(backend, value):
    """A spec or a batch, with its tensors on the device."""
    if isinstance(value, tuple):
        return tuple(placed(backend, each) for each in value)
    if is_dataclass(value):
        return replace(value, **{field.name: placed(backend, getattr(value, field.name)) for field in fields(value)})
    return value.to(backend.device) if isinstance(value, torch.Tensor) else value


def pretend_multiprocessors(backend, count):
    """With many, contexts are split."""
    backend.gpu = replace(backend.gpu, num_multiprocessors=count)


def assert_agrees(backend, found, expected):
    assert relative_error(found.float().cpu(), expected) < TOLERANCE[backend.dtype]


def rounded(backend, *shape, seed=0):
    return normal(*shape, seed=seed).to(backend.dtype).float()


class OnDevice:
    """A back end's attention, for float32 inputs and results on the host."""

    def __init__(self, backend):
        self.backend, self.new_cache = backend, backend.new_cache

    def attention(self, qkv, spec, cache, batch):
        spec, batch = placed(self.backend, (spec, batch))
        return self.backend.attention(moved(self.backend, qkv), spec, cache, batch).float().cpu()


def after_a_prefix(backend, spec, lengths, prefixes):
    """Ours and the twin's sequences. Our cache holds NaN wherever nothing is cached, or has left the window."""
    ours, theirs = (Sequences(each, spec, lengths) for each in (OnDevice(backend), TWIN))
    theirs.step(prefixes)
    ours.done = theirs.done
    for empty, filled in ((ours.cache.keys, theirs.cache.keys), (ours.cache.values, theirs.cache.values)):
        empty.copy_(filled.masked_fill((filled == 0).all(-1, keepdim=True), torch.nan))
        for table, prefix in zip(ours.tables, prefixes, strict=True):
            empty[table[: max(prefix + 1 - (spec.window or 2**30), 0) // TOKENS_PER_BLOCK]] = torch.nan
    return ours, theirs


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
    @pytest.mark.parametrize(("rows", "is_batch_invariant"), [(1, False), (3, False), (3, True), (20, True)])
    @pytest.mark.parametrize(("outputs", "inputs", "has_bias"), [(37, 100, True), (16, 2304, False)])
    def test_products(self, backend, rows, is_batch_invariant, outputs, inputs, has_bias):
        backend.is_batch_invariant, x = is_batch_invariant, rounded(backend, rows, inputs)
        weights = [rounded(backend, outputs, inputs, seed=seed) / 32 for seed in (1, 2)]
        biases = [rounded(backend, outputs, seed=seed) if has_bias else None for seed in (3, 4)]
        ours, theirs = (each.pack(weights[0], biases[0]) for each in (backend, TWIN))
        assert_agrees(backend, backend.linear(moved(backend, x), ours), TWIN.linear(x, theirs))
        assert_agrees(backend, logits := backend.logits(moved(backend, x), ours), TWIN.logits(x, theirs))
        assert logits.dtype == torch.float32
        ours, theirs = (each.pack_gated(*weights, *biases) for each in (backend, TWIN))
        assert_agrees(backend, backend.gated_linear(moved(backend, x), ours), TWIN.gated_linear(x, theirs))

    @pytest.mark.parametrize(("rows", "is_batch_invariant"), [(1, False), (2, False), (2, True)])
    @pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
    def test_activations(self, backend, rows, is_batch_invariant, activation):
        backend.is_batch_invariant = is_batch_invariant
        x, gate, up = rounded(backend, rows, 8), rounded(backend, 21, 8, seed=1), rounded(backend, 21, 8, seed=2)
        found = backend.gated_linear(moved(backend, x), backend.pack_gated(gate, up), activation)
        assert_agrees(backend, found, TWIN.gated_linear(x, TWIN.pack_gated(gate, up), activation))
        found = backend.activated_linear(moved(backend, x), backend.pack(up), activation)
        assert_agrees(backend, found, TWIN.activated_linear(x, TWIN.pack(up), activation))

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

    def test_a_norm_that_is_split_among_ranks(self, backend):
        norms = SplitNorm(0, normal(48), range(48), 96, 1e-5), SplitNorm(48, normal(22), range(48, 48), 22, 0.5)
        x, sums = rounded(backend, 3, 90), normal(3, 2).abs() * 50
        ours = moved(backend, x).clone(), placed(backend, norms)
        assert_agrees(backend, backend.sum_squares(*ours), TWIN.sum_squares(x, norms))
        found = backend.split_rms_norm(ours[0], sums.to(backend.device), ours[1])
        assert_agrees(backend, found, TWIN.split_rms_norm(x, sums, norms))


class Attention:
    @pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
    def test_whole_and_split_over_a_cache_of_stale_nan(self, backend, spec):
        ours, theirs = after_a_prefix(backend, spec, [2, 5, 142], [0, 0, PREFIX])
        is_stale = ours.cache.keys.isnan().all(-1).cpu() & theirs.cache.keys.any(-1)
        for counts, num_multiprocessors in STEPS:
            pretend_multiprocessors(backend, num_multiprocessors)
            assert_agrees(backend, torch.cat(ours.step(counts)), torch.cat(theirs.step(counts)))
        for found, expected in ((ours.cache.keys, theirs.cache.keys), (ours.cache.values, theirs.cache.values)):
            assert torch.equal(found.isnan().all(-1).cpu(), (expected == 0).all(-1) | is_stale)

    @pytest.mark.parametrize(("window", "count"), [(None, 150), (330, 150), (330, 2100)])
    def test_prompts_whose_middle_keys_need_no_mask(self, backend, window, count):
        from tailrace.engine.kernels.cuda.attention import attend  # alone, as the cache write has a program a token

        spec = replace(attention_spec((0,), 16, window=window), writes_cache=False)
        ours, theirs = after_a_prefix(backend, replace(spec, writes_cache=True), [300 + count], [300])
        batch, queries = theirs.batch([count]), moved(backend, ours.qkv[0][300:, :16]).contiguous()
        [expected] = theirs.step([count])
        blocks = ours.tables[0, 300 // TOKENS_PER_BLOCK :]
        ours.cache.write_blocks(blocks, 0, theirs.cache.read_blocks(blocks, 0))
        assert_agrees(
            backend, attend(queries, queries, spec, ours.cache, placed(backend, batch), backend.gpu, False), expected
        )

    @pytest.mark.parametrize("num_multiprocessors", [1, 4])
    def test_tokens_of_an_image_see_each_other_and_a_later_layer_reads_their_cache(self, backend, num_multiprocessors):
        pretend_multiprocessors(backend, num_multiprocessors)
        spec = replace(attention_spec((0,) * 8, 16, rotary_dim=16, window=30), sees_ahead=True)
        ours, theirs = after_a_prefix(backend, spec, [72], [50])
        last_visible = torch.arange(50, 72).index_fill(0, torch.arange(2, 20), 69).int()
        batch, qkv = replace(theirs.batch([22]), last_visible=last_visible), ours.qkv[0][50:]
        for each, x in ((spec, qkv), (replace(spec, writes_cache=False), qkv[:, 32:].contiguous())):
            found = ours.backend.attention(x, each, ours.cache, batch)
            assert_agrees(backend, found, TWIN.attention(x.clone(), each, theirs.cache, batch))

    @pytest.mark.parametrize("counts", [[1, 0, 0], [3, 0, 0]])
    def test_padding_and_the_rest_of_a_table_are_never_followed(self, backend, counts):
        pretend_multiprocessors(backend, 64)
        ours, theirs = after_a_prefix(backend, SPECS["grouped"], [68, 1, 1], [65, 0, 0])
        batch, spare = theirs.batch(counts), ints([int(ours.tables[1, 0]) * TOKENS_PER_BLOCK] * 2)
        tables = torch.nn.functional.pad(batch.block_tables[0][:1], (0, 9, 0, 2), value=2**30)
        positions, slots = torch.cat([batch.positions, spare * 0]), torch.cat([batch.slots[0], spare])
        padded = replace(batch, positions=positions, slots=(slots,), block_tables=(tables,))
        qkv = torch.nn.functional.pad(ours.qkv[0][65 : 65 + counts[0]], (0, 0, 0, 2), value=torch.nan)
        found = ours.backend.attention(qkv, ours.spec, ours.cache, padded)
        assert_agrees(backend, found[:-2], theirs.step(counts)[0])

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


class Experts:
    @pytest.mark.parametrize("tokens", [1, 5])
    @pytest.mark.parametrize("routing", moe.ROUTINGS.values(), ids=moe.ROUTINGS)
    def test_routing(self, backend, routing, tokens):
        x, weight, bias = (rounded(backend, *shape) for shape in ((tokens, 70), (70, 21), (21,)))
        found = backend.route(moved(backend, x), backend.pack_router(weight.T / 8, bias), placed(backend, routing))
        expected = TWIN.route(x, TWIN.pack_router(weight.T / 8, bias), routing)
        torch.testing.assert_close([each.cpu() for each in found], expected, atol=1e-5, rtol=1e-4)

    @pytest.mark.parametrize("routing", moe.ROUTINGS.values(), ids=moe.ROUTINGS)
    def test_a_tie_goes_to_the_lower_expert_and_nan_still_gets_distinct_ones(self, backend, routing):
        x, weight = torch.tensor([[0.0] * 8, [torch.nan] * 8]), normal(21, 8)
        tied, broken = backend.route(moved(backend, x), backend.pack_router(weight), placed(backend, routing))[
            0
        ].tolist()
        assert tied == TWIN.route(x, TWIN.pack_router(weight), routing)[0][0].tolist()
        assert len(set(broken) & set(range(21))) == routing.top_k

    @pytest.mark.parametrize(("name", "own"), [("gated", range(6)), ("biased", range(2, 5)), ("ungated", range(3))])
    @pytest.mark.parametrize(("tokens", "num_shared"), [(2, 2), (13, 0), (50, 1)])
    def test_experts_with_each_tile(self, backend, name, own, tokens, num_shared):
        spec = replace(moe.SPECS[name], own=own, hidden_size=70, num_elsewhere=6 - len(own))
        x, *shared = (rounded(backend, tokens, width, seed=width + seed) for seed, width in enumerate([70, 70, 1]))
        choices, shared = moe.choices(tokens, 4), shared[:num_shared]
        experts, ours = moe.pack_experts(backend, spec), [moved(backend, each) for each in shared]
        found = backend.moe(moved(backend, x), experts, *placed(backend, choices), *ours)
        assert_agrees(backend, found, TWIN.moe(x, moe.pack_experts(TWIN, spec), *choices, *shared))


class Sampling:
    def test_log_softmax(self, backend):
        logits = (normal(3, 9001) * 9).index_fill(1, torch.arange(0, 9001, 3), -torch.inf)
        torch.testing.assert_close(backend.log_softmax(logits.to(backend.device)).cpu(), TWIN.log_softmax(logits))

    @pytest.mark.parametrize("vocabulary", [1, 4200])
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
