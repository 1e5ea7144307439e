import random
from dataclasses import replace

import psutil
import pytest
import torch

from tailrace.engine.kernels import HeadNorm
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.levels import runnable_levels
from tailrace.engine.kernels.plain import rotate
from tests.engine.kernels.cases import TWIN, Sequences, attention_spec, every_level, ints, normal, relative_error

SPECS = {
    "grouped": attention_spec((0, 0, 0, 1, 1, 1), 64, rotary_dim=64),
    "straddling": attention_spec((0, 1, 1), 64, rotary_dim=64),
    "no-rotary": attention_spec((0, 1), 32),
    "head-norm": attention_spec((0, 0), 128, rotary_dim=128, head_norm=True),
    "odd-sizes": attention_spec((0,) * 13, 22, rotary_dim=10, head_norm=True),
    "window": attention_spec((0, 0), 80, rotary_dim=80, window=19),
    "long-window": attention_spec((0,), 16, window=270),
    "chunks": replace(attention_spec((0, 0, 1), 32, window=24), is_chunked=True, query_scales=1 + normal(2048) / 4),
    "sinks-and-gates": replace(
        attention_spec((0, 1, 1), 40, rotary_dim=20, window=30), sinks=torch.tensor([3.0, -200, 1]), has_gate=True
    ),
    "cap-and-value-norm": replace(
        attention_spec((0, 0), 24), logit_cap=1.5, head_norm=HeadNorm(torch.ones(24), torch.ones(24), 1e-5, True)
    ),
}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
LENGTHS = [1, 15, 16, 17, 70, 600]


def whole():
    return max(LENGTHS)


def test_the_twin_is_textbook_attention():
    spec = attention_spec((0, 1, 1), 8, rotary_dim=8, window=20)
    sequences = Sequences(TWIN, spec, [40])
    queries, keys, values = sequences.qkv[0].view(40, 7, 8).split([3, 2, 2], dim=1)
    queries, keys = rotate(queries, spec.rotary[:40]), rotate(keys, spec.rotary[:40])
    found = sequences.run(lambda: 7).view(40, 3, 8)
    for token in range(40):
        seen = slice(max(0, token - 19), token + 1)
        for head, kv_head in enumerate(spec.kv_head_of):
            weights = (keys[seen, kv_head] @ queries[token, head] * spec.scale).softmax(0)
            torch.testing.assert_close(found[token, head], weights @ values[seen, kv_head])


def test_the_twin_caps_scores_then_adds_the_sink_and_gates_the_result():
    spec = replace(attention_spec((0,), 8), logit_cap=0.7, sinks=torch.tensor([0.5]), has_gate=True)
    sequences = Sequences(TWIN, spec, [20])
    queries, gates, keys, values = sequences.qkv[0].split(8, dim=1)
    powers = (0.7 * torch.tanh(queries @ keys.T * spec.scale / 0.7)).exp().tril()
    expected = powers @ values / (powers.sum(1, keepdim=True) + spec.sinks.exp()) * gates.sigmoid()
    torch.testing.assert_close(sequences.run(lambda: 7), expected)


@pytest.mark.parametrize("level", [None, *runnable_levels()])
@pytest.mark.parametrize("sees_ahead", [True, False])
def test_a_token_sees_on_to_its_last_visible_one_if_the_spec_says_so(level, sees_ahead):
    backend, spec = CpuBackend(level, 2) if level else TWIN, attention_spec((0, 0), 16, window=9)
    sequences = Sequences(backend, replace(spec, sees_ahead=sees_ahead), [3, 60])
    sequences.step([0, 10])
    own = torch.arange(60)
    last = torch.where((own >= 12) & (own < 49), 48, own)  # an image that is longer than the window and than a tile
    batch = replace(sequences.batch([3, 50]), last_visible=torch.cat([own[:3], last[10:]]).int())
    queries, keys, values = sequences.qkv[1].view(60, 4, 16).transpose(0, 1).split([2, 1, 1])
    hidden = (own > (last if sees_ahead else own)[:, None]) | (own <= own[:, None] - 9)
    expected = (queries @ keys.mT * spec.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ values
    qkv = torch.cat([sequences.qkv[0], sequences.qkv[1][10:]])
    found = backend.attention(qkv, sequences.spec, sequences.cache, batch)[3:]
    assert relative_error(found, expected.transpose(0, 1).flatten(1)[10:]) < 0.015


@pytest.mark.parametrize("backend", [TWIN, CpuBackend("portable", 2)], ids=["plain", "cpu"])
def test_a_layer_may_attend_over_the_cache_of_another(backend):
    spec = attention_spec((0, 1, 1), 32, rotary_dim=16, head_norm=True, window=19)
    sequences = Sequences(backend, spec, [40])
    batch, expected = sequences.batch([40]), sequences.step([40])[0]
    queries = sequences.qkv[0][:, : 3 * 32].clone()
    assert torch.equal(backend.attention(queries, replace(spec, writes_cache=False), sequences.cache, batch), expected)


@every_level
@every_spec
def test_attention_matches_the_twin(level, spec):
    found, expected = (Sequences(backend, spec, LENGTHS).run(whole) for backend in (CpuBackend(level, 2), TWIN))
    assert relative_error(found, expected) < 0.015


@every_level
@every_spec
def test_a_token_has_the_same_bits_however_it_is_scheduled(level, spec):
    at_once = Sequences(CpuBackend(level, 1), spec, LENGTHS).run(whole)
    choices = random.Random(0)
    chunked = Sequences(CpuBackend(level, 3), spec, LENGTHS).run(lambda: choices.choice([0, 1, 1, 1, 2, 5, 16, 37]))
    assert torch.equal(chunked, at_once)


@every_level
@every_spec
def test_a_lone_stream_shared_among_threads_has_the_same_bits(level, spec):
    at_once = Sequences(CpuBackend(level, 1), spec, [800]).run(lambda: 800)
    counts = iter([500, *[1] * 20, 245, *[2, 1, 4] * 5])
    assert torch.equal(Sequences(CpuBackend(level, 4), spec, [800]).run(counts.__next__), at_once)


@every_level
def test_what_a_block_held_before_leaves_no_trace(level):
    backend, spec = CpuBackend(level, 2), SPECS["grouped"]
    expected = Sequences(backend, spec, [48]).run(lambda: 5)
    poisoned, reused = Sequences(backend, spec, [48]), Sequences(backend, spec, [48])
    poisoned.qkv[0][::2], poisoned.qkv[0][1::2] = torch.nan, torch.inf
    poisoned.run(whole)
    poisoned.cache.write_blocks(ints([1]), 0, torch.full((1, 2, 16, 64), torch.nan))
    reused.cache = poisoned.cache
    assert torch.equal(reused.run(lambda: 5), expected)


@every_level
@pytest.mark.parametrize("spec", [SPECS["straddling"], SPECS["odd-sizes"]])
def test_blocks_move_between_caches(level, spec):
    source, target, twin = (Sequences(each, spec, [50]) for each in (CpuBackend(level, 2), CpuBackend(level, 1), TWIN))
    source.step([48]), twin.step([48])
    blocks = source.tables[0, :3]
    for kv_head in range(spec.num_kv_heads):
        contents = source.cache.read_blocks(blocks, kv_head)
        assert relative_error(contents.float(), twin.cache.read_blocks(blocks, kv_head)) < 0.004
        target.cache.write_blocks(blocks, kv_head, contents.float())
    target.done = [48]
    assert torch.equal(target.step([2])[0], source.step([2])[0])


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("slots", [0, 16], "slot"),
        ("positions", [0, -1], "position"),
        ("query_starts", [0, 3], "query starts"),
        ("context_lengths", [1], "exceed"),
        ("last_visible", [1, 2], "last visible"),
        ("last_visible", [1, 0], "last visible"),
        ("context_lengths", [17], "block table"),
        ("block_tables", [[1]], "block is outside"),
    ],
)
def test_an_index_out_of_range_is_refused(field, values, message):
    sequences = Sequences(CpuBackend("portable", 1), replace(SPECS["grouped"], sees_ahead=True), [2])
    column = (ints(values),) if field in ("slots", "block_tables") else ints(values)
    batch = replace(sequences.batch([2]), **{field: column})
    with pytest.raises(IndexError, match=message):
        sequences.backend.attention(normal(2, 640), sequences.spec, sequences.cache, batch)


@pytest.mark.parametrize("backend", [TWIN, CpuBackend("portable", 1)], ids=["plain", "cpu"])
def test_an_unused_cache_takes_no_memory(backend):
    before = psutil.Process().memory_info().rss
    cache = backend.new_cache((1 << 30) // (16 * backend.cache_bytes_per_token(4, 64)), 4, 64)
    assert not cache.read_blocks(ints([5]), 3).any()
    assert psutil.Process().memory_info().rss - before < 50 << 20
