from dataclasses import replace

from bench import rank_host


def test_every_load_runs_on_todays_executor(monkeypatch):
    monkeypatch.setattr(rank_host, "NUM_STEPS", 17)
    for load in rank_host.LOADS:
        assert rank_host.measure(replace(load, num_sequences=3, longest=600)) > 0
