import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tailrace import LLM, Client, EngineError, SamplingParams
from tailrace.api import watch
from tailrace.ipc.curve import new_key
from tests.servers import free_port, model_folder, wait_for
from tests.tailrace.replays import ENDLESS, SENTENCE

FOREVER = SamplingParams(seed=ENDLESS, max_tokens=None)


def family(llm):
    launcher = psutil.Process(llm._engine._process.pid)
    return {"launcher": launcher} | {child.cmdline()[0].split()[1]: child for child in launcher.children()}


def are_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(is_alive, processes))


@contextmanager
def script(code, trace_path, folder):
    opening = f"import os, sys, time\nfrom tailrace import *\nMODEL, TRACE = {model_folder()!r}, {str(trace_path)!r}\n"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(
        [sys.executable, "-c", opening + code], text=True, start_new_session=True, env=environment, **pipes
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_start_up_error_is_the_launchers_own_message(tmp_path):
    with pytest.raises(EngineError, match=r"no config\.json"):
        LLM(tmp_path)


def test_a_dead_engine_fails_every_result_and_a_client_outlives_it(trace_path, tmp_path):
    settings = {
        "replay": trace_path,
        "replay_step_ms": 5,
        "endpoint": f"ipc://{tmp_path}/e",
        "max_num_seqs": 2,
        "max_queued_requests": 0,
    }
    with LLM(model_folder(), **settings) as llm, Client(settings["endpoint"]) as client:
        processes = family(llm)
        results = [client.generate_async("Hi", FOREVER, streaming=True)]
        next(results[0])
        results += [llm.generate_async("Hi", FOREVER) for _ in range(5)]
        processes["router"].kill()
        for result in results:
            with pytest.raises(EngineError):
                result.result(timeout=30)
        wait_for(lambda: are_gone(processes.values()) and llm._session.failure)
        with pytest.raises(EngineError, match=r"router .* was killed"):
            llm.generate("Hi")
        with LLM(model_folder(), stream_interval=4, **settings) as second:
            processes = family(second)
            assert client.generate("Hi", SamplingParams(seed=0)).outputs[0].text == SENTENCE
            stream = second.generate_async("Hi", SamplingParams(seed=0, max_tokens=9), streaming=True)
            assert [len(step.outputs[0].token_ids_diff) for step in stream] == [4, 4, 1]
        assert are_gone(processes.values()) and not os.path.exists(tmp_path / "e")


def test_a_tcp_endpoint_admits_a_client_with_its_key_alone(trace_path, tmp_path):
    key, key_file, endpoint = new_key(), tmp_path / "key", f"tcp://127.0.0.1:{free_port()}"
    key_file.touch(0o600)
    key_file.write_text(key)
    with LLM(model_folder(), replay=trace_path, endpoint=endpoint, key_file=key_file):
        for credentials in ({"key": key}, {"key_file": key_file}):
            with Client(endpoint, **credentials) as client:
                assert client.generate("Hi", SamplingParams(seed=0)).outputs[0].text == SENTENCE
        for credentials in ({"key": new_key()}, {"key_file": ""}):
            with pytest.raises(EngineError, match="key"):
                Client(endpoint, **credentials)


def test_silence_is_death(llm, monkeypatch, tmp_path):
    router = family(llm)["router"]
    with Client(llm.endpoint) as client:
        monkeypatch.setattr(watch, "_SILENT_TICKS", 2)
        router.suspend()
        try:
            with pytest.raises(EngineError, match="no engine answers"):
                client.generate("Hi")
        finally:
            router.resume()
    with pytest.raises(EngineError, match="no engine answers"):
        Client(f"ipc://{tmp_path}/nobody")


def test_a_suspended_caller_raises_no_alarm_and_its_forked_child_keeps_no_engine(trace_path, tmp_path):
    code = """
from tailrace.api import watch
llm = LLM(MODEL, replay=TRACE, replay_step_ms=100)
watch._SILENT_TICKS = 8
result = llm.generate_async("Hi", SamplingParams(seed=0), streaming=True)
next(result)
print(flush=True)
print(result.result().outputs[0].finish_reason, llm._engine._process.pid, flush=True)
if os.fork() == 0:
    time.sleep(100)
os.kill(os.getpid(), 9)
"""
    with script(code, trace_path, tmp_path) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        engine = psutil.Process(process.pid).children(recursive=True)
        time.sleep(2.5)  # longer than the silence that it allows
        os.killpg(process.pid, signal.SIGCONT)
        assert process.stdout.readline().split()[0] == "stop"
        wait_for(lambda: are_gone(engine))


def test_ctrl_c_while_loading_leaves_nothing(trace_path, tmp_path):
    plugin = tmp_path / "slow.py"
    plugin.write_text("import sys, time\nprint('loading', file=sys.stderr, flush=True)\ntime.sleep(100)")
    (folder := tmp_path / "t").mkdir()
    with script(f"LLM(MODEL, replay=TRACE, plugin={str(plugin)!r})", trace_path, folder) as process:
        assert process.stderr.readline() == "loading\n"
        engine = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read().count("Traceback") == 1
        assert are_gone(engine) and not list(folder.iterdir())
