"""The supervisor alone, with children that are no processes."""

import asyncio
from unittest.mock import Mock

import pytest

from tailrace.errors import EngineError
from tailrace.ipc.control import Addresses, Ready, Start
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher import supervisor


def test_a_replacement_that_cannot_be_spawned_is_tried_again_and_then_stops_the_engine(monkeypatch):
    async def run():
        settings = Settings(model="m", max_restarts=1)
        monkeypatch.setattr(supervisor, "LocalChild", lambda role, index, *_: Mock(role=role, index=index))
        monkeypatch.setattr(supervisor.Supervisor, "_tick", lambda _: None)
        engine = supervisor.Supervisor(settings, [], None, {})
        model = ModelInfo(folder="", tokenizer_folder="", vocab_size=1, max_model_len=2, eos_token_ids=[])
        addresses = Addresses(clients=[], pool=[], logs=[], plans=[])
        engine.begin(
            Start(role="router", index=0, name="", settings=settings, model=model, addresses=addresses, folder="")
        )
        [worker] = engine.children("worker")
        engine._on_message(worker, Ready(""))
        monkeypatch.setattr(supervisor, "LocalChild", spawn := Mock(side_effect=BlockingIOError("no processes")))
        engine._on_exit(worker, "it died")
        with pytest.raises(EngineError, match="a worker could not be started: no processes"):
            await asyncio.wait_for(engine.ended, 20)
        assert spawn.call_count == 2

    asyncio.run(run())
