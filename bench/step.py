"""What a step costs beyond its matrix products, through HTTP: `python -m bench.step [PART...]`.

Each figure stands beside its baseline from the same run, and the two take turns.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from statistics import median

import torch
import uvloop

from bench import kernels, load, servers
from bench.load import BATCH, SINGLE, SMALL, WARM_UP, Prompts, Workload
from bench.parts import run_parts
from bench.report import spread, table
from tailrace.engine.kernels import select_backend
from tailrace.engine.models import SingleRank, load_model

DECODE = Workload("16 streams", streams=16, requests=16, prompt_tokens=4, output_tokens=64)
SAMPLINGS: dict[str, load.Json] = {
    "greedy": {},
    "temperature 0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "greedy, top-5 logprobs": {"logprobs": 5},
}
LONG_CONTEXT, LONG_PROMPT, IDLE_SECONDS = 4096, 2048, 3


def speed(server: servers.Server, workload: Workload, prompts: Prompts, fields: load.Json | None = None) -> float:
    return load.measure(server.url, SMALL, workload, prompts, fields).tokens_per_second


def against_first(title: str, rows: dict[str, list[float]]) -> str:
    baseline = median(next(iter(rows.values())))
    lines = ([name, spread(speeds), f"{median(speeds) / baseline:.0%}"] for name, speeds in rows.items())
    return table([title, "Tokens/s", "Of the first row"], lines)


@torch.inference_mode()
def one_stream(num_runs: int) -> Iterator[str]:
    """The server beside the bare model of `bench.kernels`, whose context is the middle of SINGLE's."""
    model = load_model(
        kernels.model_folder(SMALL), select_backend("cpu"), SingleRank(), max_model_len=kernels.MAX_CONTEXT
    )
    step, prompts, rounds = kernels.make_step(model, kernels.SHAPES[0]), Prompts(SMALL), []
    with servers.tailrace(SMALL) as server:
        speed(server, WARM_UP, prompts)
        for _ in range(num_runs):
            bare = 1000 / kernels.median_ms(step, seconds=0.5)
            body = load.completion(SMALL, prompts.text(SINGLE.prompt_tokens), SINGLE.output_tokens)
            [timeline] = uvloop.run(load.drive(server.url, [body], streams=1))
            whole = timeline.output_tokens / (timeline.ended - timeline.sent)
            rounds.append((bare, 1 / median(timeline.gaps), whole))
    names = ["the kernels alone, by the median step", "the server, by the median gap", "the server, with the prompt"]
    rows = (
        [name, spread([each[at] for each in rounds]), spread([100 * each[at] / each[0] for each in rounds])]
        for at, name in enumerate(names)
    )
    yield table(["One stream", "Tokens/s", "Of the kernels', %"], rows)


def sampling(num_runs: int) -> Iterator[str]:
    prompts, rows = Prompts(SMALL), {name: list[float]() for name in SAMPLINGS}
    with servers.tailrace(SMALL) as server:
        speed(server, WARM_UP, prompts)
        for name in list(SAMPLINGS) * num_runs:
            rows[name].append(speed(server, DECODE, prompts, SAMPLINGS[name]))
    yield against_first(f"Sampling, {DECODE.name}", rows)


def context(num_runs: int) -> Iterator[str]:
    """The prompts repeat, so that only the first run waits for them; their time is not counted."""
    prompts = Prompts(SMALL)
    bodies = {f"{length:,}": load.completion(SMALL, prompts.text(length), 64) for length in (32, LONG_CONTEXT)}
    rows = {name: list[float]() for name in bodies}
    with servers.tailrace(SMALL) as server:
        for name in list(bodies) * num_runs:
            [timeline] = uvloop.run(load.drive(server.url, [bodies[name]], streams=1))
            rows[name].append(1 / median(timeline.gaps))
    yield against_first("Decoding one stream, tokens of context", rows)


def ranks(num_runs: int) -> Iterator[str]:
    prompts, threads = Prompts(SMALL), max(len(os.sched_getaffinity(0)) // 2, 1)
    layouts = {f"1 rank of {2 * threads} threads": (1, 2 * threads), f"2 ranks of {threads}": (2, threads)}
    speeds = {workload: {name: list[float]() for name in layouts} for workload in (SINGLE, DECODE, load.PREFILL)}
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(servers.tailrace(SMALL, "-tp", num_ranks, "--num-threads", num_threads))
            for name, (num_ranks, num_threads) in layouts.items()
        }
        for server in running.values():
            speed(server, WARM_UP, prompts)
        for workload, _, name in product(speeds, range(num_runs), layouts):
            speeds[workload][name].append(speed(running[name], workload, prompts))
    yield from (against_first(workload.name, rows) for workload, rows in speeds.items())


async def interrupted(server: servers.Tailrace, prompts: Prompts) -> tuple[load.Timeline, load.Timeline]:
    """A running stream, and the long prompt that arrives in the middle of it."""
    short, long = load.completion(SMALL, prompts.text(8), 400), load.completion(SMALL, prompts.text(LONG_PROMPT), 1)
    under_way = server.status()["totals"]["generated_tokens"] + 10
    running = asyncio.create_task(load.drive(server.url, [short], streams=1))
    while not running.done() and server.status()["totals"]["generated_tokens"] < under_way:
        await asyncio.sleep(0.05)
    [arrival], [stream] = await load.drive(server.url, [long], streams=1), await running
    if not stream.arrivals[0] < arrival.sent < arrival.ended < stream.ended:
        raise load.LoadError("the stream did not run for the whole of the long prompt")
    return stream, arrival


def stall(num_runs: int) -> Iterator[str]:
    prompts = Prompts(SMALL)
    with servers.tailrace(SMALL) as server:
        speed(server, WARM_UP, prompts)
        runs = [uvloop.run(interrupted(server, prompts)) for _ in range(num_runs)]
    rows: dict[str, list[float]] = {
        "the stream's usual gap, ms": [1000 * median(stream.gaps) for stream, _ in runs],
        "its longest gap, ms": [1000 * max(stream.gaps) for stream, _ in runs],
        "the whole prompt, ms": [1000 * (arrival.ended - arrival.sent) for _, arrival in runs],
        "tokens streamed meanwhile": [sum(a.sent < moment < a.ended for moment in s.arrivals) for s, a in runs],
    }
    yield table([f"A prompt of {LONG_PROMPT:,} tokens arrives", ""], ([name, spread(v)] for name, v in rows.items()))


def budget(num_runs: int) -> Iterator[str]:
    """What even streams cost. The two servers take turns at going first."""
    prompts, flags = Prompts(SMALL), {"no budget": ["--step-budget-ms", "0"], "the default": []}
    results = {name: list[load.Result]() for name in flags}
    with ExitStack() as stack:
        running = {name: stack.enter_context(servers.tailrace(SMALL, *words)) for name, words in flags.items()}
        for server in running.values():
            speed(server, WARM_UP, prompts)
        for number in range(num_runs):
            for name in reversed(flags) if number % 2 else flags:
                results[name].append(load.measure(running[name].url, SMALL, BATCH, prompts))
    columns = ("tokens_per_second", "p99_gap_ms", "first_token_ms")
    rows = ([name, *(spread([getattr(run, of) for run in runs]) for of in columns)] for name, runs in results.items())
    yield table(["BATCH, with", "Tokens/s", "99th percentile between tokens, ms", "First token, ms"], rows)
    shares = [
        100 * ours.tokens_per_second / none.tokens_per_second for none, ours in zip(*results.values(), strict=True)
    ]
    yield f"Throughput with the budget, against none in the same round: {spread(shares)}%"


def footprint(num_runs: int) -> Iterator[str]:
    prompts, launches = Prompts(SMALL), []
    for number in range(num_runs):
        with servers.tailrace(SMALL) as server:
            speed(server, load.FIRST_TOKEN, prompts)
            launches.append(time.perf_counter() - server.launched)
            if number == 0:
                speed(server, BATCH, prompts)
                pss_mb, idle = server.pss_mb(), idle_share(server)
    rows = [["launch to the first token, s", spread(launches, 1)], ["PSS after BATCH, MB", f"{pss_mb:,.0f}"]]
    yield table(["All processes", ""], [*rows, ["idle, share of a core", f"{idle:.2%}"]])


def idle_share(server: servers.Server) -> float:
    time.sleep(0.5)
    before = server.total_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return (server.total_cpu_seconds() - before) / IDLE_SECONDS


if __name__ == "__main__":
    parts = one_stream, sampling, context, ranks, stall, budget, footprint
    run_parts(__doc__, {part.__name__: part for part in parts})
