import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from tests.engine.executor.rig import Engine, encode, tiny_model
from tests.engine.executor.test_groups import ranks
from tests.gpu.collectives import as_a_host_of_its_own, check_on_ranks
from tests.gpu.families import every_family, family, logprobs, requests, use_lively_weights
from tests.gpu.killed_rank import assert_a_stream_is_the_same_through_a_kill
from tests.gpu.ranks import COUNTING, PLAIN, SMALL, RankOnAGpu, assert_agree, on_gpu
from tests.servers import SMALL as REAL_MODEL
from tests.servers import free_port, model_folder


class TestRank(RankOnAGpu):
    pass


@every_family
def test_a_native_family_in_bfloat16_has_the_same_bits_alone_and_in_chunks_among_others(monkeypatch, case):
    use_lively_weights(monkeypatch)
    settings = {"dtype": "bfloat16", "batch_invariant": True, "enable_prefix_caching": False}
    engine, work = on_gpu(family(case), max_num_batched_tokens=16, **settings), requests(37, 5, 18, 1, max_tokens=12)
    assert torch.equal(logprobs(engine.together(work)), logprobs(engine.alone(work)))


def test_a_real_model_in_bfloat16_scores_its_tokens_as_a_cpu_does_in_float32():
    if not isinstance(try_to_load_from_cache(REAL_MODEL, "model.safetensors"), str):
        pytest.skip(f"{REAL_MODEL} has not been downloaded")
    prompt = "The capital of France is"
    ours = on_gpu(model_folder(), dtype="auto").generate(prompt, temperature=0, ignore_eos=True, logprobs=0)
    assert ours.text.startswith(" Paris")
    cpu = Engine(model_folder(), backend="plain", dtype="float32")
    scored = cpu.generate(encode(prompt) + ours.token_ids, prompt_logprobs=0, max_tokens=1).prompt_logprobs
    expected = [each.logprob for each in scored[-len(ours.token_ids) :]]
    assert [each.logprob for each in ours.logprobs] == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(("size", "kind"), [(2, "nccl"), (4, "nccl"), (2, "one-shot")])
def test_collectives_of_ranks_on_one_gpu_in_and_between_graphs(tmp_path, size, kind):
    check_on_ranks("cuda", size, tmp_path, kind)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_on_one_gpu_give_the_same_stream_through_a_kill(tmp_path, monkeypatch, size):
    assert_a_stream_is_the_same_through_a_kill("cuda", size, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("size", "settings"), [(2, {}), (2, {"speculative": "ngram"}), (2, {"one_shot_all_reduce": True}), (4, {})], ids=str
)
def test_ranks_on_nccl_agree_with_one(size, settings):
    """Where GPUs are too few, the ranks meet as hosts do, and all take the first."""
    is_shared = torch.cuda.device_count() < size
    store = f"127.0.0.1:{free_port()}" if is_shared else None
    settings = {"device": "cuda", "backend": "cuda", "dtype": "float32", **SMALL, **settings}
    with ranks(size, tiny_model(64), store, as_a_host_of_its_own if is_shared else None, **settings) as (engine, _):
        assert_agree(engine.together(COUNTING), on_gpu(**PLAIN).together(COUNTING))
