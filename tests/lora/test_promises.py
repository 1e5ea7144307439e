"""A real rank and scheduler in memory: an adapter's bits do not depend on its neighbours, its slot or the cache."""

from functools import cache

import pytest

from tests.engine.executor.rig import REQUESTS, Engine
from tests.gpu.pretend import Graph, PretendGpu
from tests.lora.rig import save_adapter, tiny_llama

NAMES = (None, "fern", "moss", "ivy")
WORK = [(prompt, sampling | {"adapter": name}) for prompt, sampling in REQUESTS[:4] for name in NAMES]


@cache
def modules():
    targets = {"fern": "all-linear", "moss": ["v_proj", "embed_tokens", "lm_head"], "ivy": ["down_proj"]}
    adapters = {name: save_adapter(tiny_llama()[1], len(name), target_modules=own)[0] for name, own in targets.items()}
    return [f"{name}={folder}" for name, folder in adapters.items()]


def engine(**settings):
    return Engine(str(tiny_llama()[0]), load_format="auto", enable_lora=True, lora_modules=modules(), **settings)


@cache
def alone():
    return engine(enable_prefix_caching=False).alone(WORK)


def test_each_adapter_answers_otherwise_and_the_base_model_as_without_any():
    assert len({str(outputs[0].logprobs) for outputs in alone()[: len(NAMES)]}) == len(NAMES)
    assert Engine(str(tiny_llama()[0]), load_format="auto").alone(REQUESTS[:4]) == alone()[:: len(NAMES)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1},
        {"max_loras": 2, "max_num_batched_tokens": 13, "async_scheduling": True},
        {"max_loras": 2, "kv_cache_tokens": 256},
        {"speculative": "ngram"},
    ],
    ids=str,
)
def test_the_same_bits_in_a_batch_and_from_the_cache(settings):
    mixed = engine(**settings)
    assert mixed.together(WORK) == alone()
    assert mixed.together(WORK[::-1]) == alone()[::-1] and mixed.totals.cached_tokens


def test_the_same_bits_through_the_death_of_ranks():
    mixed = engine(max_loras=2)
    outputs = [mixed.submit(prompt, **sampling) for prompt, sampling in WORK]
    for _ in range(2):
        mixed.run(25)
        mixed.replace_rank()
    mixed.run()
    assert outputs == alone()


def test_cuda_graphs_follow_each_steps_adapters(monkeypatch):
    pytest.importorskip("triton")
    work = [(prompt, sampling | {"max_tokens": 6}) for prompt, sampling in WORK[: len(NAMES)]]
    settings = {"dtype": "float32", "max_loras": 2, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    expected = engine(**settings).together(work)
    replays, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    with PretendGpu(monkeypatch):
        found = engine(device="cuda", kv_cache_tokens=512, **settings).together(work)
    assert replays
    for [ours], [theirs] in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert [x.logprob for x in ours.logprobs] == pytest.approx([x.logprob for x in theirs.logprobs], abs=1e-4)
