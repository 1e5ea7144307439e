import pytest

from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tailrace.launcher import defaults


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Sixteen cores, and no GPU yet."""
    monkeypatch.setattr(defaults, "usable_cores", lambda: 16)
    monkeypatch.setattr(defaults, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)


def counts(**given):
    settings = defaults.with_defaults(Settings(model="m", **given))
    return settings.num_postprocess_workers, settings.api_server_count


@pytest.mark.parametrize(("cores", "ranks", "count"), [(2, 1, 1), (9, 1, 2), (16, 1, 4), (16, 8, 2), (192, 16, 4)])
def test_with_a_gpu_workers_and_gateways_follow_the_cores(monkeypatch, cores, ranks, count):
    monkeypatch.setattr(defaults, "usable_cores", lambda: cores)
    assert counts(device="cuda", tensor_parallel_size=ranks) == (count, count)


def test_numbers_that_are_given_stand():
    assert counts(device="cuda", num_postprocess_workers=1) == (1, 4)
    assert counts(device="cuda", api_server_count=1) == (4, 1)


def test_only_a_gpu_that_will_be_used_counts(monkeypatch, tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert counts() == (1, 1)
    (tmp_path / "nvidia3").touch()
    assert counts() == (4, 4)
    assert counts(device="cpu") == counts(backend="cpu") == counts(replay="trace") == (1, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert counts() == (1, 1)


@pytest.mark.parametrize(
    ("variable", "flag", "expected"), [("", None, False), ("0", None, False), ("1", None, True), ("1", False, False)]
)
def test_vllms_variable_asks_for_batch_invariance_unless_the_flag_is_given(monkeypatch, variable, flag, expected):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    assert defaults.with_defaults(Settings(model="m", batch_invariant=flag)).batch_invariant is expected


def test_what_cannot_be_honoured_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "maybe")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT must be 0 or 1"):
        counts()
    for settings, message in (({"batch_invariant": True}, "excludes --batch-invariant"), ({"nnodes": 2}, "one host")):
        with pytest.raises(ValueError, match=message):
            check(Settings(model="m", one_shot_all_reduce=True, **settings))
