"""However a request is scheduled, it gets the same bits."""

import time
from functools import cache

import pytest
import torch

from tailrace.engine.executor import sizes
from tailrace.engine.executor.device_copy import Fence
from tailrace.engine.executor.pipeline import Pipeline
from tailrace.engine.executor.warmup import warm_up
from tailrace.ipc.generation import Image, Prompt
from tailrace.ipc.plans import Plan
from tailrace.ipc.token_ids import pack
from tests.engine.executor.rig import REQUESTS, Engine, new_sequence, tiny_model
from tests.servers import model_folder


@cache
def expected():
    return Engine(enable_prefix_caching=False).alone(REQUESTS)


def pad(rank, passes=None):
    """A plain call stands in for a graph's replay."""
    passes = [] if passes is None else passes
    rank.runner.capture_graphs(lambda run: lambda: passes.append(1) or run(), 64)


def test_batched_and_from_the_prefix_cache():
    engine = Engine()
    assert engine.together(REQUESTS) == engine.together(REQUESTS) == expected()
    assert engine.totals.cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
def test_chunked_and_preempted(overlaps):
    engine = Engine(kv_cache_tokens=144, max_num_batched_tokens=11, async_scheduling=overlaps)
    assert engine.together(REQUESTS) == expected()
    assert engine.totals.preemptions
    assert bool(engine.num_overlaps) == overlaps


@pytest.mark.parametrize("settings", [{}, {"async_scheduling": True}, {"speculative": "ngram"}])
def test_padded(settings):
    passes = []
    assert Engine(prepare=lambda rank: pad(rank, passes), **settings).together(REQUESTS) == expected()
    assert passes


def test_a_real_model_gives_the_same_tokens_padded_and_overlapped():
    prompts = ["The capital of France is", "One, two, three,", "def add(a, b):"]
    requests = [(text, {"temperature": 0.4 * i, "max_tokens": 8, "logprobs": 1}) for i, text in enumerate(prompts)]
    plain = Engine(model_folder()).together(requests)
    assert plain[0][0].text.startswith(" Paris")
    engine = Engine(model_folder(), prepare=pad, async_scheduling=True)
    assert engine.together(requests) == plain
    assert engine.num_overlaps


@pytest.mark.parametrize("settings", [{}, {"speculative": "ngram"}, {"speculative": tiny_model(64, layers=1)}])
def test_a_new_rank_goes_on_where_the_old_one_stopped(settings):
    engine = Engine(**settings)
    outputs = [engine.submit(prompt, **sampling) for prompt, sampling in REQUESTS]
    engine.run(9)
    assert outputs != expected()
    first = engine.rank.capacity
    engine.replace_rank()
    engine.run()
    assert (outputs, engine.rank.capacity) == (expected(), first)


def test_prompt_logprobs_are_those_of_generating_the_same_tokens():
    engine = Engine(max_num_batched_tokens=7)
    drawn = engine.generate([3], logprobs=3, ignore_eos=True)
    assert engine.generate([3, *drawn.token_ids], prompt_logprobs=3, max_tokens=1).prompt_logprobs == drawn.logprobs


def test_the_pipeline_delivers_a_step_before_it_samples_the_next(monkeypatch):
    monkeypatch.setattr(Fence, "is_passed", lambda self: False)
    prompt, sampling = REQUESTS[2]
    new = new_sequence(0, prompt, [], sampling)
    results = []
    pipeline = Pipeline(Engine().rank.executor, results.append)
    began = time.perf_counter()
    with torch.inference_mode():
        pipeline.submit(Plan(0, 0, [], [new], [0], [len(prompt)], [0], [(0, 0, [0, 1])]))
        for step in range(1, 20):
            pipeline.submit(Plan(0, step, [], [], [0], [1], [0]))
        assert not pipeline.is_idle
        monkeypatch.undo()
        pipeline.poll()
    assert pipeline.is_idle
    assert 0 < sum(result.seconds for result in results) <= time.perf_counter() - began  # no time counts twice
    assert [result.token_ids[0][0] for result in results] == expected()[2][0].token_ids[:20]


def test_an_image_replaces_its_tokens_across_chunks_and_a_bad_one_fails_alone():
    seen = []

    def teach_images(rank):
        model = rank.runner.model

        def embed_image(image):
            seen.append(image.digest)
            if image.digest == b"bad":
                raise ValueError("the image is torn")
            return model.embed(torch.tensor(list(image.digest)))

        model.embed_image = embed_image

    shown = list(range(20, 32))
    engine = Engine(prepare=teach_images, max_num_batched_tokens=5)
    prompts = [
        Prompt(pack([3, *[1] * 12, 4]), [Image(digest, list(range(1, 13)), {})]) for digest in (b"bad", bytes(shown))
    ]
    [[bad], [good]] = engine.together([(prompt, {"logprobs": 1}) for prompt in prompts])
    assert (bad.error, bad.token_ids) == ("the image is torn", [])
    assert good == engine.generate([3, *shown, 4], logprobs=1)
    assert seen == [b"bad", bytes(shown)]


def test_a_warm_up_leaves_the_cache_as_it_was():
    engine = Engine()
    engine.together(REQUESTS)
    with torch.inference_mode():
        warm_up(engine.rank.runner, num_tokens=600, num_draws=8)
    assert engine.together(REQUESTS) == expected()


def test_a_default_cache_holds_a_context_if_memory_allows():
    def tokens(memory):
        return 16 * sizes.default_cpu_blocks(1000, max_model_len=8192, max_num_seqs=4, memory=memory)

    assert [tokens(memory) for memory in (10**12, 64_000_000, 20_000_000, 3_200_000)] == [32768, 16000, 8192, 1600]


def test_a_gpu_cache_takes_what_is_free_below_the_limit():
    gib = 2**30
    assert sizes.gpu_blocks(2**16, sizes.spare_gpu_memory(60 * gib, 80 * gib, utilization=0.75)) == 39.5 * 1024
    with pytest.raises(ValueError, match="gpu-memory-utilization"):
        sizes.gpu_blocks(2**16, sizes.spare_gpu_memory(8 * gib, 80 * gib, utilization=0.9))


def test_a_memory_limit_above_the_process_counts(tmp_path):
    (tmp_path / "pod/app").mkdir(parents=True)
    (tmp_path / "pod/memory.max").write_text("123456\n")
    (tmp_path / "pod/app/memory.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/pod/app\n")
    assert sizes.usable_memory(tmp_path, tmp_path / "membership") == 123456


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="GPU"):
        Engine(device="cuda")
