"""A failing machine ends in service, a clear error or a stopped engine: never in a hang."""

import http.client
import os
import shutil
import signal
import socket
from contextlib import closing
from pathlib import Path

from tests.servers import serve, wait_for

PATH = "/v1/completions"
HELLO = {"prompt": "Hi", "max_tokens": 1}
TRACE = [[[300]] * 50]
NUM_BYTES = 16_000_000
PLUGIN = f"""
import multiprocessing, subprocess, time
from tailrace import Formatter

class Large(Formatter):
    name = "large"
    def format(self, delta):
        return "x" * {NUM_BYTES}

def idle(has_begun):
    has_begun.set()
    time.sleep(60)

class Helpers(Formatter):
    name = "helpers"
    def format(self, delta):
        fork = multiprocessing.get_context("fork")
        forked = fork.Process(target=idle, args=[has_begun := fork.Event()])
        forked.start(), has_begun.wait()
        started = subprocess.Popen(["sleep", "60"])
        started.terminate(), forked.terminate(), forked.join(3)
        return f"{{started.wait(3)}} {{forked.exitcode}}"
"""


def test_a_cleaned_folder_does_no_harm_until_a_process_dies_and_then_stops_the_engine():
    with serve(trace=TRACE) as server:
        [worker] = server.pids("worker")
        shutil.rmtree(Path(server.status()["endpoint"].removeprefix("ipc://")).parent)
        assert server.ask(PATH, HELLO)[0] == 200
        os.kill(worker, signal.SIGKILL)
        assert server.process.wait(30) == 1 and "set TMPDIR" in server.log


def test_a_plugins_helpers_can_be_terminated_and_a_drain_waits_for_a_slow_download(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    with serve("--plugin", tmp_path / "plugin.py", "--max-unread-bytes", 2 * NUM_BYTES, trace=TRACE) as server:
        assert server.ask(PATH, HELLO | {"output_formatter": "helpers"}) == (200, b"-15 -15")
        with closing(link := http.client.HTTPConnection("127.0.0.1", server.port)):
            link.connect()
            link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            link.request("POST", PATH, b'{"prompt": "Hi", "max_tokens": 1, "output_formatter": "large"}')
            response = link.getresponse()
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_for(lambda: server.ask("/ready")[0] == 503)
            for _ in range(20):  # no request is open, and without the download the first of these would be too late
                assert server.status()["health"] == "draining"
            assert len(response.read()) == NUM_BYTES
        assert server.process.wait(20) == 0
