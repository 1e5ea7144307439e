"""The CUDA route of a rank, from start-up on, with a pretended GPU."""

import importlib.util

import pytest
import torch

from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import capacity
from tailrace.engine.kernels import select_backend
from tests.gpu.pretend import GPU, Graph, Kernels, PretendGpu
from tests.gpu.ranks import RankOnAGpu, no_host_waits, on_gpu

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    threads = torch.get_num_threads()
    with PretendGpu(monkeypatch):
        yield
    torch.set_num_threads(threads)


class TestRank(RankOnAGpu):
    pass


def test_the_pretence_notices_what_a_gpu_would():
    x = torch.ones(2, device=GPU)
    with pytest.raises(AssertionError, match="two devices"):
        x + torch.ones(2)
    with no_host_waits(), pytest.raises(AssertionError, match="wait"):
        x[0].item()
    assert x.to("cpu", non_blocking=True).tolist() != [1, 1]


def test_kernels_that_fail_their_check_give_way_to_plain_torch_unless_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(Kernels, "rms_norm", lambda self, x, weight, eps: x)
    assert select_backend(device=GPU).name == "plain"
    assert "the norm differs from plain torch" in caplog.text
    with pytest.raises(ValueError, match=r"cannot use cuda kernels: .* the norm differs"):
        select_backend("cuda", GPU)


def test_without_triton_the_warning_names_the_extra(monkeypatch, caplog):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert select_backend(device=GPU).name == "plain"
    assert "tailrace[cuda]" in caplog.text


def test_no_rank_replays_graphs_if_another_cannot(monkeypatch):
    monkeypatch.setattr(Rendezvous, "gather", lambda self, name, text: [text, "0" if name == "graphs" else text])
    monkeypatch.setattr(Graph, "replay", lambda self: pytest.fail("a graph was replayed"))
    assert on_gpu().generate([3], max_tokens=2, ignore_eos=True).token_ids


def test_running_out_of_memory_names_the_settings_that_help(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Kernels, "new_cache", refuse)
    monkeypatch.setattr("tailrace.engine.kernels.cuda.check_against_twin", lambda backend: None)
    with pytest.raises(ValueError, match="--kv-cache-tokens"):
        on_gpu()


def test_what_others_hold_is_outside_our_share_but_still_not_free():
    def cache_gib(taken_before):
        free, total, taken_before = (count * 2**30 for count in (70 - taken_before, 80, taken_before))
        return capacity.spare_gpu_memory(free, total, 0.5, taken_before) / 2**30

    assert [cache_gib(taken_before) for taken_before in (0, 40, 60)] == [29.5, 29.5, 9.5]
