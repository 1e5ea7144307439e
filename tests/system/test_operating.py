"""What an operator sees of a running server."""

import subprocess

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailrace.engine.replay.trace import read_trace
from tests.servers import SMALL, TAILRACE, serve, wait_for

STEPS = [[300], [301, 302], [303]]
PROMPT = "A secret recipe. " * 10


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return tmp_path_factory.mktemp("record") / "trace.jsonl"


@pytest.fixture(scope="module")
def server(recording):
    with serve("--log-level", "debug", "--record", recording, trace=[STEPS]) as server:
        server.ids = [server.call("/v1/completions", {"prompt": PROMPT})["id"] for _ in range(2)]
        assert server.ask("/v1/completions", {"prompt": PROMPT, "top_p": 7})[0] == 400
        wait_for(server.is_idle)
        yield server


def test_metrics_count_what_happened_under_vllms_names(server):
    samples = [s for f in text_string_to_metric_families(server.ask("/metrics")[1].decode()) for s in f.samples]
    assert {sample.labels["model_name"] for sample in samples} == {SMALL}
    values = {sample.name: sample.value for sample in samples}
    wanted = {
        "vllm:generation_tokens_total": 10,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:request_queue_time_seconds_bucket": 2,
        "vllm:request_success_total": 2,
        "vllm:kv_cache_usage_perc": 0,
        "tailrace:worker_lag_seconds": 0,
        "tailrace:restarts_total": 0,
    }
    assert {name: values[name] for name in wanted} == wanted


def test_the_log_has_request_ids_and_no_prompt(server):
    assert all(request_id in server.log for request_id in server.ids) and "secret" not in server.log


def test_processes_have_readable_names(server):
    for process in server.status()["processes"]:
        assert " ".join(psutil.Process(process["pid"]).cmdline()).strip() == f"tailrace {process['role']} 0"


def test_traffic_is_recorded_step_for_step(server, recording):
    assert read_trace(recording) == [[*STEPS, [2]]] * 2


def test_top_shows_the_server_or_says_that_there_is_none(server):
    for address in server.url, server.status()["endpoint"]:
        shown = subprocess.check_output([TAILRACE, "top", address, "--interval", "0.05"], text=True)
        assert all(words in shown for words in ("ready", "0 running", "tokens/s", "39% of prompt tokens", "worker"))
    missing = subprocess.run([TAILRACE, "top", f"{server.url}/elsewhere"], capture_output=True, text=True)
    assert missing.returncode == 1 and "no status from" in missing.stderr
