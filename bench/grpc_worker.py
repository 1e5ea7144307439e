"""What the gRPC worker costs: `python -m bench.grpc_worker [PART...]`. The two sides of each comparison take turns."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from bench import load, servers
from bench.load import BATCH, PREFILL, SMALL, WARM_UP, LoadError, Prompts, Workload
from bench.parts import run_parts
from bench.report import spread, table
from tailrace.ipc.curve import new_key
from tailrace.ipc.settings import TOKENS_PER_BLOCK

NUM_TOP = 5


@contextmanager
def engine(*flags: object) -> Iterator[tuple[servers.Tailrace, str, Any]]:
    """The server, the address of its gRPC port, and a client."""
    port = servers.free_port()
    with (
        servers.tailrace(SMALL, "--grpc-port", port, *flags) as server,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        yield server, f"grpc://127.0.0.1:{port}", vllm_engine_pb2_grpc.VllmEngineStub(channel)


@contextmanager
def smg(worker_url: str) -> Iterator[servers.Server]:
    command: list[object] = [Path(sys.executable).with_name("smg"), "launch", "--worker-urls", worker_url]
    command += ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", servers.free_port()]
    with servers.serve([*command, "--shutdown-grace-period-secs", 1]) as front:
        deadline = time.monotonic() + servers.START_SECONDS
        while front.get("/readiness")[0] != 200:
            if time.monotonic() > deadline:
                raise servers.StartError("the gateway did not take the engine as a worker")
            time.sleep(0.1)
        yield front


def requests(prompts: Prompts, workload: Workload, **sampling: object) -> list[Any]:
    sampling |= {"temperature": 0, "ignore_eos": True, "max_tokens": workload.output_tokens}
    inputs = ({"input_ids": prompts.tokenizer.encode(text).ids} for text in prompts.texts(workload))
    return [pb.GenerateRequest(tokenized=each, sampling_params=sampling, stream=True) for each in inputs]


def compare(title: str, sides: dict[str, Callable[[Workload], float]], num_runs: int) -> str:
    """Each side gives a workload's tokens a second. The share is of the first side, within each run."""
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(WARM_UP)
    for run in range(num_runs):
        for name in reversed(sides) if run % 2 else sides:
            speeds[name].append(sides[name](BATCH))
    base = next(iter(speeds.values()))
    shares = {name: [100 * own / first for own, first in zip(runs, base, strict=True)] for name, runs in speeds.items()}
    rows = ([name, spread(runs), spread(shares[name], 1)] for name, runs in speeds.items())
    return table([title, "Tokens/s", "% of the first"], rows)


def gateway(num_runs: int) -> Iterator[str]:
    prompts = Prompts(SMALL)

    def speed(url: str, workload: Workload) -> float:
        return load.measure(url, SMALL, workload, prompts).tokens_per_second

    with engine() as (server, worker_url, _), smg(worker_url) as front:
        sides = {"our HTTP port": partial(speed, server.url), "SMG, then gRPC": partial(speed, front.url)}
        yield compare("BATCH through", sides, num_runs)


def logprobs(num_runs: int) -> Iterator[str]:
    prompts = Prompts(SMALL)

    def speed(stub: Any, num_top: int | None, workload: Workload) -> float:
        messages, started = requests(prompts, workload, logprobs=num_top), time.perf_counter()
        with ThreadPoolExecutor(workload.streams) as pool:
            completes = list(pool.map(lambda message: list(stub.Generate(message))[-1].complete, messages))
        seconds, length = time.perf_counter() - started, workload.output_tokens
        for complete in completes:
            num_scores = sum(len(top.values) for top in complete.output_logprobs.top_logprobs)
            if (len(complete.output_ids), num_scores) != (length, length * (num_top or 0)):
                raise LoadError(f"{len(complete.output_ids)} tokens came with {num_scores} top logprobs")
        return workload.counted_tokens / seconds

    with engine() as (_, _, stub):
        sides = {"no logprobs": partial(speed, stub, None), f"the top {NUM_TOP}": partial(speed, stub, NUM_TOP)}
        yield compare("BATCH over gRPC with", sides, num_runs)


def time_transfer(producer: Any, consumer: Any, message: Any) -> tuple[float, float]:
    """Milliseconds to compute a prompt, and to move it: what fetching its blocks adds to having them already."""
    num_moved = (len(message.tokenized.input_ids) - 1) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK

    def timed(stub: Any, params: str, num_cached: int) -> tuple[float, Any]:
        message.kv_transfer_params_json, started = params, time.perf_counter()
        complete = list(stub.Generate(message))[-1].complete
        if complete.cached_tokens != num_cached:
            raise LoadError(f"{complete.cached_tokens} tokens were cached, not {num_cached}")
        return 1000 * (time.perf_counter() - started), complete

    computing, prefilled = timed(producer, json.dumps({"do_remote_decode": True}), 0)
    fetching, _ = timed(consumer, prefilled.kv_transfer_params_json, num_moved)
    having, _ = timed(consumer, "{}", num_moved)
    return computing, fetching - having


def transfer(num_runs: int) -> Iterator[str]:
    prompts, rows = Prompts(SMALL), []
    with tempfile.NamedTemporaryFile("w") as key_file:
        print(new_key(), file=key_file, flush=True)
        for name, key in (("in the clear", ""), ("encrypted", key_file.name)):
            port = servers.free_port()
            with (
                engine("--key-file", key, "--kv-transfer-port", port) as (_, _, producer),
                engine("--key-file", key, "--kv-transfer-peer", f"127.0.0.1:{port}") as (_, _, consumer),
            ):
                messages = [message for _ in range(num_runs + 1) for message in requests(prompts, PREFILL)]
                timings = [time_transfer(producer, consumer, message) for message in messages[1:]][1:]
            computing, moving = zip(*timings, strict=True)
            rows.append([name, spread(computing), spread(moving), f"{median(moving) / median(computing):.1%}"])
    yield table([f"The KV of {PREFILL.prompt_tokens:,} tokens, on loopback", "Compute, ms", "Move, ms", "Share"], rows)


PARTS = {"gateway": gateway, "logprobs": logprobs, "transfer": transfer}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
