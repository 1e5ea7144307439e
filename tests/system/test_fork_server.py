"""Forked ranks are children like any other, whatever becomes of their fork server."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from tailrace.engine.kernels.cpu.kept import has_shared_huge_pages
from tailrace.ipc.control import Addresses, Forked, Start
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher import fork_server, head_start
from tailrace.launcher.child import wait_until_gone
from tests.engine.executor.rig import tiny_model
from tests.servers import are_gone, serve, wait_for

TOY = """
import os, signal
from tailrace.ipc.fork_server import serve

def prepare(start):
    exec(os.environ["PREPARE"])
    server = os.getpid()

    def main(start, launcher):
        launcher.ready(f"{server} {len(start.model.chat_template)}")
        exec(start.name)
        launcher.wait()

    return main

serve(lambda: None, prepare)
"""
START = Start(
    role="rank",
    index=0,
    name="",
    settings=Settings(model="m"),
    model=ModelInfo(folder="", tokenizer_folder="", vocab_size=1, max_model_len=2, eos_token_ids=[], chat_template=""),
    addresses=Addresses(clients=[], pool=[], logs=[], plans=[]),
    folder="",
)


@pytest.fixture(autouse=True)
def _toy(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PREPARE", "")
    monkeypatch.setattr(fork_server, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("tailrace.launcher.liveness._LEAST_LOADING_TICKS", 6000)


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.002)


@asynccontextmanager
async def forking():
    """Gives a function that starts a rank which runs some code once it is ready. At the end no process may be left."""
    server, ranks, before = fork_server.ForkServer("toy"), [], set(psutil.Process().children())

    def spawn(code="", template=""):
        ranks.append(rank := server.spawn(len(ranks)))
        rank.heard, rank.has_exited = [], False
        rank.send(replace(START, name=code, model=replace(START.model, chat_template=template)))
        rank.watch(lambda _, message: rank.heard.append(message), lambda _: setattr(rank, "has_exited", True))
        return rank

    try:
        yield spawn
    finally:
        for rank in ranks:
            rank.kill()
        server.close()
    assert not wait_until_gone(ranks, 60) and set(psutil.Process().children()) == before


async def server_of(rank):
    await until(lambda: rank.is_ready)
    return psutil.Process(int(rank.heard[1].notice.split()[0]))


def test_a_forked_rank_is_our_own_child_and_its_end_is_named():
    async def run():
        async with forking() as spawn:
            living, unwanted, long = spawn(), spawn(), spawn(template="x" * 2**20)
            unwanted.kill()
            exiting, crashing = spawn("os._exit(3)"), spawn("os.kill(os.getpid(), signal.SIGUSR1)")
            await until(lambda: long.is_ready and exiting.has_exited and crashing.has_exited)
            await until(lambda: exiting.is_gone() and crashing.is_gone())
            assert exiting.exit_reason() == f"rank 3 (pid {exiting.pid}) exited with status 3"
            assert crashing.exit_reason().endswith(f"died: {signal.strsignal(signal.SIGUSR1)}")
            server = await server_of(living)
            assert living.heard[0] == Forked(living.pid) and long.heard[1].notice == f"{server.pid} {2**20}"
            assert psutil.Process(living.pid).ppid() == os.getpid() and not server.children() and not unwanted.heard
            assert psutil.Process(living.pid).num_fds() == psutil.Process(long.pid).num_fds() == server.num_fds()

            spawn().kill()  # while it is being forked
            await server_of(spawn())

    asyncio.run(run())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("is_needed", [False, True])
def test_ranks_outlive_their_fork_server_and_another_takes_its_place(how, is_needed, caplog):
    async def run():
        async with forking() as spawn:
            lost = await server_of(first := spawn())
            lost.send_signal(how)
            if not is_needed:
                await until(lambda: "starting another" in caplog.text)
            assert await server_of(spawn()) != lost and not first.has_exited
            cause = "was killed" if how == signal.SIGKILL else "stopped answering"
            assert caplog.messages == [f"the fork server (pid {lost.pid}) {cause}; starting another"]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("import no_such_torch", "ModuleNotFoundError: No module named 'no_such_torch'"),
        ("os.kill(os.getpid(), 9)", "was killed while starting, perhaps for want of memory"),
        ("os.fork = lambda: os.close(-1)", "could not be started: [Errno 9]"),
        ("os.fork = lambda f=os.fork, p=os.getpid(): f() if os.getpid() == p else os.close(-1)", "started: Bad file"),
    ],
)
def test_ranks_that_cannot_be_forked_fail_with_the_cause(monkeypatch, fault, words):
    async def run():
        async with forking() as spawn:
            ranks = spawn(), spawn()
            await until(lambda: all(rank.has_exited for rank in ranks))
            assert all(words in rank.startup_error for rank in ranks)

    monkeypatch.setenv("PREPARE", fault)
    asyncio.run(run())


SPY = """
import sys

NAMES = ["is_available", "device_count", "_lazy_init"]

def noting(function):
    def call():
        open({path!r}, "a").write(open("/proc/self/cmdline").read().strip("\\0 ") + "\\n")
        return function()
    return call

def spy(event, arguments):
    if event == "import" and NAMES:
        for name in [name for name in NAMES if name in getattr(cuda := sys.modules.get("torch.cuda"), "__dict__", ())]:
            setattr(cuda, name, noting(getattr(cuda, name)))
            NAMES.remove(name)

if sys.orig_argv[-1].endswith("fork_server"):
    sys.addaudithook(spy)
"""


def mapped_weights(rank):
    """The access to each mapping of packed weights, its file, and when that was last written."""
    times = {(state := path.stat()).st_ino: state.st_mtime_ns for path in Path(f"/proc/{rank}/fd").iterdir()}
    lines = [line.split() for line in Path(f"/proc/{rank}/maps").read_text().splitlines() if "tailrace weights" in line]
    return {(access, inode, times[int(inode)]) for _, access, _, _, inode, *_ in lines}


def test_a_real_fork_server_has_one_thread_leaves_cuda_alone_keeps_the_weights_and_ends_with_its_launcher(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY.format(path=str(askers := tmp_path / "askers")))
    body = {"prompt": [5, 6], "max_tokens": 4, "temperature": 0, "logprobs": 1}
    with serve("--load-format", "dummy", "--num-threads", 1, model=tiny_model()) as server:
        expected = server.call("/v1/completions", body)["choices"]
        [forker] = [child for child in server.children() if "fork server" in " ".join(child.cmdline())]
        packed = mapped_weights(first := server.pids("rank")[0])
        assert [access for access, *_ in packed] == ["r--s"] * has_shared_huge_pages()
        os.kill(first, signal.SIGKILL)
        assert server.call("/v1/completions", body)["choices"] == expected
        assert mapped_weights(wait_for(lambda: server.pids("rank"))[0]) == packed
        assert f"rank 0 (pid {first}) was killed" in server.log
        assert forker.num_threads() == 1 and set(askers.read_text().splitlines()) == {"tailrace rank 0"}
        threads = [thread.id for child in server.children() for thread in child.threads()]
        assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in threads} == {os.nice(0)}  # all have theirs back

        frozen = [forker.pid, *wait_for(lambda: server.pids("rank"))]
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: are_gone(frozen), 20)


@pytest.mark.parametrize("turn", ["taken", "outdated", "unused"])
def test_a_head_start_is_taken_only_if_the_environment_is_the_same_and_is_never_left_behind(monkeypatch, turn):
    async def run():
        with head_start.fork_server(True):
            [early] = set(psutil.Process().children()) - before
            if turn == "outdated":
                monkeypatch.setenv("PREPARE", "pass")
            if turn != "unused":
                server = fork_server.ForkServer("toy")
                rank = server.spawn(0)
                assert early.is_running() == (turn == "taken") and len(psutil.Process().children()) == len(before) + 1
                rank.kill(), server.close()

    monkeypatch.setattr(head_start, "FORK_SERVER", "toy")
    before = set(psutil.Process().children())
    asyncio.run(run())
    assert set(psutil.Process().children()) == before
