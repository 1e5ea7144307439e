"""The CUDA route of a rank, from start-up on, with a pretended GPU."""

import importlib.util
from functools import partial

import pytest
import torch
import transformers

from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import sizes
from tailrace.engine.kernels import select_backend
from tailrace.engine.kernels.plain import PlainBackend, PlainCache
from tests.engine.models.rig import TINY
from tests.gpu.pretend import GPU, Graph, Kernels, PretendGpu
from tests.gpu.ranks import COUNTING, PLAIN, RankOnAGpu, assert_agree, no_host_waits, on_gpu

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


def count_replays(monkeypatch):
    replays, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    return replays


def wrong_from(name, num_rows, fault):
    """A kernel that is right for fewer rows."""
    right = getattr(Kernels, name)
    return lambda self, x, *rest: (right if len(x) < num_rows else partial(fault, right))(self, x, *rest)


def forgets_the_residual(right, self, x, residual, *rest):
    return right(self, x, residual.clone(), *rest)


def forgets_the_cache(right, self, qkv, spec, cache, batch):
    return right(self, qkv, spec, PlainCache(cache.keys, cache.values.clone()), batch)


@pytest.mark.parametrize(
    ("name", "num_rows", "fault", "reason"),
    [
        ("rms_norm", 64, lambda right, self, x, *_: x, "differs from plain torch"),
        ("add_rms_norm", 1, forgets_the_residual, "differs from plain torch"),
        ("logits", 4, lambda right, *arguments: right(*arguments) * torch.nan, "differs from plain torch"),
        ("gated_linear", 16, lambda *_: 1 / 0, "division by zero"),
        ("sample", 1, lambda right, self, logits, *_: logits.argmax(1), "differs from plain torch"),
        ("attention", 8, forgets_the_cache, "with no graphs"),
    ],
)
def test_a_kernel_that_fails_its_check_alone_gives_way_to_plain_torch(
    monkeypatch, caplog, name, num_rows, fault, reason
):
    monkeypatch.setattr(Kernels, name, wrong_from(name, num_rows, fault))
    replays = count_replays(monkeypatch)
    assert_agree(on_gpu(backend="auto").together(COUNTING[:1]), on_gpu(**PLAIN).together(COUNTING[:1]))
    [warning] = caplog.messages
    assert f"kernel {name} failed" in warning and reason in warning
    assert bool(replays) == (name != "attention")


@pytest.mark.parametrize(
    ("settings", "flag"), [({}, "--backend cuda"), ({"backend": "auto", "batch_invariant": True}, "--batch-invariant")]
)
def test_a_setting_that_needs_the_kernels_makes_a_failure_an_error(monkeypatch, settings, flag):
    monkeypatch.setattr(Kernels, "rms_norm", lambda self, x, weight, eps: x)
    with pytest.raises(ValueError, match=f"{flag} cannot be honoured, since the CUDA kernel rms_norm failed"):
        on_gpu(**settings)


def test_rounding_that_a_sharp_softmax_magnifies_is_no_fault(monkeypatch):
    def sharp(self, logits):
        return (logits * 1e4).log_softmax(-1).exp()

    monkeypatch.setattr(PlainBackend, "log_softmax", sharp)
    monkeypatch.setattr(Kernels, "log_softmax", lambda self, logits: sharp(self, logits + 1e-6 * logits.sin().sign()))
    backend, logits = select_backend("cuda", GPU, "float32"), torch.tensor([[3.1415, 3.1416]], device=GPU)
    with backend.checking():
        found = backend.log_softmax(logits)
    assert (found - sharp(backend, logits)).abs().max() > 1e-3


def test_batch_invariance_is_refused_for_a_family_that_is_not_native(tmp_path):
    transformers.AutoConfig.for_model("gpt2", **TINY).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="--batch-invariant needs a native family"):
        on_gpu(str(tmp_path), batch_invariant=True)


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
    with pytest.raises(ValueError, match="--kv-cache-tokens"):
        on_gpu()


def test_what_others_hold_is_outside_our_share_but_still_not_free():
    def cache_gib(taken_before):
        free, total, taken_before = (count * 2**30 for count in (70 - taken_before, 80, taken_before))
        return sizes.spare_gpu_memory(free, total, 0.5, taken_before) / 2**30

    assert [cache_gib(taken_before) for taken_before in (0, 40, 60)] == [29.5, 29.5, 9.5]
