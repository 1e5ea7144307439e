"""The supervisor alone, with children that are no processes."""

import asyncio
from unittest.mock import Mock

import pytest

from tailrace.errors import EngineError
from tailrace.ipc.control import Addresses, Heartbeat, Progress, Ready, Start
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher import supervisor
from tailrace.launcher.liveness import is_stuck


@pytest.fixture
def begin(monkeypatch):
    def child(role, index, *_):
        state = {"is_ready": False, "is_importing": False, "num_silent_ticks": 0, "is_suspended": lambda: False}
        return Mock(role=role, index=index, **state)

    def begin(folder="", **settings):
        engine = supervisor.Supervisor(settings := Settings(model="m", **settings), [], None, {})
        model = ModelInfo(folder="", tokenizer_folder="", vocab_size=1, max_model_len=2, eos_token_ids=[])
        addresses = Addresses(clients=[], pool=[], logs=[], plans=[])
        engine.begin(
            Start(role="router", index=0, name="", settings=settings, model=model, addresses=addresses, folder=folder)
        )
        return engine

    monkeypatch.setattr(supervisor, "LocalChild", child)
    monkeypatch.setattr(supervisor, "forks_ranks", lambda settings: False)
    monkeypatch.setattr(supervisor.Supervisor, "_tick", lambda _: None)
    return begin


@pytest.mark.parametrize("sign", [Heartbeat(), Progress(1, 80)])
def test_ranks_may_load_for_as_long_as_one_of_their_replica_gives_signs_of_life(begin, sign, tmp_path):
    async def run():
        engine = begin(str(tmp_path), tensor_parallel_size=2, data_parallel_size=2)
        ranks = engine.children("rank")
        for _ in range(10):
            engine._on_message(ranks[1], sign)
            stuck = [[is_stuck(rank, num_start_ticks=2) for _ in range(100)][-1] for rank in ranks]
        assert stuck == [False, False, True, True]

    asyncio.run(run())


def test_a_replacement_that_cannot_be_spawned_is_tried_again_and_then_stops_the_engine(begin, monkeypatch):
    async def run():
        engine = begin(max_restarts=1)
        [worker] = engine.children("worker")
        worker.is_ready = True
        engine._on_message(worker, Ready(""))
        monkeypatch.setattr(supervisor, "LocalChild", spawn := Mock(side_effect=BlockingIOError("no processes")))
        engine._on_exit(worker, "it died")
        with pytest.raises(EngineError, match="a worker could not be started: no processes"):
            await asyncio.wait_for(engine.ended, 20)
        assert spawn.call_count == 2

    asyncio.run(run())


@pytest.mark.parametrize("num_turns", [0, 5])
@pytest.mark.parametrize("roles", [("rank", "scheduler"), ("scheduler",)])
def test_a_rank_and_its_scheduler_that_die_together_are_one_restart(begin, roles, num_turns):
    async def come_up(engine):
        while not engine.children("rank"):
            await asyncio.sleep(0)
        for child in list(engine._children.values()):
            child.is_ready = True
            engine._on_message(child, Ready(""))

    async def run():
        await come_up(engine := begin(max_restarts=2))
        for count in 1, 2:
            for role in roles:
                engine._on_exit(*engine.children(role), "it died")
                for _ in range(num_turns):  # in which new ranks are started
                    await asyncio.sleep(0)
            assert not engine.ended.done()
            await come_up(engine)
            assert engine._num_restarts == {"rank": count, "scheduler": count}
        engine._on_exit(*engine.children("rank"), "it died")
        assert "limit of 2 restarts" in str(engine.ended.exception())

    asyncio.run(run())
