"""Ranks as real processes, on shared memory and on gloo."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
from msgspec.structs import replace

from tailrace.engine.distributed.shared_memory import SharedMemoryGroup
from tailrace.ipc import plans
from tailrace.ipc.control import Address, Heartbeat, Progress, Ready
from tailrace.ipc.generation import Grammar
from tailrace.ipc.pipe import Pipe
from tailrace.ipc.sockets import Hub, Waiter
from tests.engine.executor.rig import REQUESTS, Engine, Requests, new_folder, start_for, tiny_model
from tests.gpu.collectives import check_on_ranks
from tests.gpu.killed_rank import assert_a_stream_is_the_same_through_a_kill
from tests.servers import free_port


def on_threads(path, size, work, timeout=60):
    barrier = threading.Barrier(size)
    with ThreadPoolExecutor(size) as pool:
        return list(
            pool.map(lambda rank: work(SharedMemoryGroup(path, rank, size, barrier.wait, timeout)), range(size))
        )


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shared_memory_sums_in_rank_order_at_every_length(tmp_path, size, dtype):
    parts = torch.randn(size, 300_001, generator=torch.Generator().manual_seed(0)).to(dtype)
    total = sum(parts[1:], parts[0])

    def work(group):
        for length in [*range(1, 40), 2**17, 300_001]:
            assert torch.equal(group.all_reduce(parts[group.rank, :length].clone()), total[:length])
        gathered = group.gather(parts[group.rank])
        assert gathered is None if group.rank else torch.equal(gathered, parts)
        return group.broadcast(torch.tensor([group.rank + 7])).item()

    assert on_threads(tmp_path / "exchange", size, work) == [7] * size
    assert not list(tmp_path.iterdir())


def test_a_silent_peer_is_an_error(tmp_path):
    with pytest.raises(TimeoutError):
        on_threads(tmp_path / "exchange", 2, lambda group: group.rank or group.all_reduce(torch.ones(1)), timeout=0.01)


class Processes(Requests):
    def __init__(self, start, hub):
        super().__init__(start, hub.send_encoded)
        self._hub = hub
        self._serve_until(lambda: self.scheduler.ranks.capacity)

    def run(self):
        self.scheduler.step()
        self._serve_until(lambda: self.scheduler.oldest_step is None and not self.scheduler.status().requests.waiting)

    def _serve_until(self, condition):
        while not condition():
            Waiter(self._hub).wait(60)
            assert self._hub.is_readable(), "the ranks are silent"
            for peer, message in self._hub.receive():
                self.scheduler.from_rank(peer, message)
                self.scheduler.step()


@contextmanager
def ranks(size, model, store=None, variables_of=None, **settings):
    folder, children, settings = new_folder(), [], {"device": "cpu", "num_threads": 1, **settings}
    address = Address(f"ipc://{folder}/plans")
    hub = Hub([address], plans.FromRank)
    try:
        for index in range(size):
            start = start_for(model, index, folder, store, tensor_parallel_size=size, **settings)
            ours, theirs = socket.socketpair()
            variables = os.environ | (variables_of(index) if variables_of else {})
            with theirs:
                command = [sys.executable, "-P", "-m", "tailrace.engine.executor"]
                children.append((subprocess.Popen(command, stdin=theirs, env=variables), Pipe(ours)))
            children[-1][1].send(replace(start, addresses=replace(start.addresses, plans=[address])))
        for _, pipe in children:
            while isinstance(message := pipe.wait(), Progress | Heartbeat):
                pass
            assert isinstance(message, Ready), message
        yield Processes(start, hub), [process for process, _ in children]
    finally:
        for process, pipe in children:
            process.kill()
            process.wait()
            pipe.close()
        hub.close()


@pytest.mark.parametrize(
    ("size", "on_gloo", "settings"),
    [
        (2, False, {"speculative": tiny_model(layers=1)}),
        (2, True, {"async_scheduling": True}),
        (3, True, {"async_scheduling": True}),
        (4, True, {"speculative": "ngram"}),
    ],
)
def test_ranks_agree_with_one_to_rounding_and_with_themselves_to_the_bit(size, on_gloo, settings, capfd):
    requests = [REQUESTS[0], REQUESTS[1], REQUESTS[3], ("Hi", {"grammar": Grammar("regex", "ab{9}"), "temperature": 0})]
    store = f"127.0.0.1:{free_port()}" if on_gloo else None
    with ranks(size, tiny_model(), store, **settings) as (engine, processes):
        together = engine.together(requests)
        assert together == engine.alone(requests)
        assert bool(engine.totals.accepted_drafts) == ("speculative" in settings)
        sockets = [each for process in processes for each in psutil.Process(process.pid).net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    assert "deprecated" not in capfd.readouterr().err
    one = Engine(tiny_model())
    assert [output.token_ids for [output] in together[2:]] == [o.token_ids for [o] in one.together(requests[2:])]
    [[ours], prompt] = together[0], REQUESTS[0][0]
    scored = one.generate(prompt + ours.token_ids, prompt_logprobs=1, max_tokens=1).prompt_logprobs[len(prompt) - 1 :]
    assert [each.logprob for each in ours.logprobs] == pytest.approx(
        [each.top_logprobs[0] for each in scored], abs=2e-3
    )


def test_a_rank_exits_when_a_collective_fails():
    with ranks(2, tiny_model(64), f"127.0.0.1:{free_port()}") as (engine, [survivor, victim]):
        victim.kill()
        engine.submit([3])
        engine.scheduler.step()
        assert survivor.wait(60) == 1


def test_the_collectives_of_gpus_sum_in_rank_order_on_gloo(tmp_path):
    check_on_ranks("cpu", 3, tmp_path)


def test_the_gpus_test_of_a_killed_rank_holds_on_a_cpu(tmp_path, monkeypatch):
    assert_a_stream_is_the_same_through_a_kill("cpu", 2, tmp_path, monkeypatch)
