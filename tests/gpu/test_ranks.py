import pytest
import torch
from torch import distributed

from tailrace.engine.distributed.process_groups import NcclGroup
from tailrace.engine.executor.cuda_graphs import GraphRecorder
from tests.engine.executor.rig import Engine, encode, tiny_model
from tests.engine.executor.test_groups import ranks
from tests.gpu.ranks import COUNTING, PLAIN, SMALL, RankOnAGpu, assert_agree, on_gpu
from tests.servers import model_folder


class TestRank(RankOnAGpu):
    pass


def test_a_real_model_in_bfloat16_scores_its_tokens_as_a_cpu_does_in_float32():
    prompt = "The capital of France is"
    ours = on_gpu(model_folder(), dtype="auto").generate(prompt, temperature=0, ignore_eos=True, logprobs=0)
    assert ours.text.startswith(" Paris")
    cpu = Engine(model_folder(), backend="plain", dtype="float32")
    scored = cpu.generate(encode(prompt) + ours.token_ids, prompt_logprobs=0, max_tokens=1).prompt_logprobs
    expected = [each.logprob for each in scored[-len(ours.token_ids) :]]
    assert [each.logprob for each in ours.logprobs] == pytest.approx(expected, abs=0.3)


@torch.inference_mode()
def test_nccl_runs_in_and_between_graphs_on_one_rank(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    device = torch.device("cuda", 0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=device)
    group, x = NcclGroup(), torch.zeros(8, device=device)
    replay = GraphRecorder()(lambda: group.all_reduce(x + 1))
    try:
        x += 2
        assert group.all_gather(group.broadcast(replay())).tolist() == [[3] * 8]
    finally:
        del replay  # a live graph would make the next call hang
        distributed.destroy_process_group()


@pytest.mark.parametrize(("size", "settings"), [(2, {}), (2, {"speculative": "ngram"}), (4, {})])
def test_ranks_on_nccl_agree_with_one(size, settings):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    with ranks(size, tiny_model(64), device="cuda", backend="cuda", dtype="float32", **SMALL, **settings) as (
        engine,
        _,
    ):
        assert_agree(engine.together(COUNTING), on_gpu(**PLAIN).together(COUNTING))
