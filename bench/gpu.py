"""Run the GPU tests, then time models in real shapes with random weights over HTTP: `python -m bench.gpu`.

Flags that it does not know go to `tailrace serve`. A missed goal shows in the table, and is not an error.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import torch
import uvloop

from bench import load, servers
from bench.gpu_models import SHAPES, Shape
from bench.load import Json, Workload
from bench.report import spread, table
from tailrace.ipc.cores import usable_cores


@dataclass(frozen=True)
class Load:
    workload: Workload
    goals: dict[str, float]  # on an H200, by shape
    fields: Json = field(default_factory=dict)
    is_latency: bool = False  # judged by the milliseconds to its first token, and not by tokens a second

    def figure(self, result: load.Result) -> float:
        return result.first_token_ms if self.is_latency else result.tokens_per_second

    def speedup(self, ours: float, theirs: float) -> float:
        return theirs / ours if self.is_latency else ours / theirs


def _load(name: str, streams: int, prompt: int, output: int, *goals: float, **fields: object) -> Load:
    by_shape = dict(zip(SHAPES, goals, strict=False))
    return Load(Workload(name, streams, streams, prompt, output), by_shape, fields, name.endswith("ms"))


LOADS = [
    _load("1 stream, 32 in, 256 out", 1, 32, 256, 1069, 227, 360),
    _load("the same with top-p 0.9", 1, 32, 256, 713, 205, temperature=1, top_p=0.9),
    _load("the same with top-k 50 too", 1, 32, 256, temperature=1, top_p=0.9, top_k=50),
    _load("32 streams, 1,024 in, 256 out", 32, 1024, 256, 15_500, 3550, 1850),
    _load("256 streams, 128 in, 256 out", 256, 128, 256, 70_000, 18_700, 12_000),
    _load("a prompt of 128: first token, ms", 1, 128, 1, 5.6, 10.6, 16.8),
    _load("a prompt of 8,000", 1, 8000, 1, 158_000, 33_800, 45_000),
    _load("a prompt of 32,000", 1, 32_000, 1, 103_000, 26_000),
]
BANDWIDTH_GOALS = {"1B": 0.60, "8B": 0.78}  # one stream's share
SAMPLING_GOAL, INVARIANCE_GOAL = 0.05, 0.10  # the most that each may cost
NUM_WATCHED, NUM_OTHERS = 8, 64
ON_A_GPU = ["--device", "cuda", "--backend", "cuda"]
NEED_THE_MEMORY = "beyond_two_to_the_31 or share_of_the_memory"  # the tests that cannot share the GPU
Figures = list[list[float]]  # by load, by round


def copy_bandwidth(device: str, num_bytes: int = 2**30) -> float:
    """Bytes read plus bytes written in a second, at the best of several tries."""
    source = torch.ones(num_bytes // 4, device=device)
    target, best, copies = torch.empty_like(source), 0.0, 20
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # waits for the device
        best = max(best, 2 * num_bytes * copies / (time.perf_counter() - began))
    return best


def run_tests() -> bool:
    """Most of their time goes to compiling kernels, so they run side by side."""
    pytest, root = [sys.executable, "-m", "pytest", "-q", "tests/gpu"], Path(__file__).parents[1]
    runs = ["-n", str(min(usable_cores(), 12)), "-k", f"not ({NEED_THE_MEMORY})"], ["-k", NEED_THE_MEMORY]
    return not sum(subprocess.run([*pytest, *each], cwd=root).returncode for each in runs)


@dataclass(frozen=True)
class Target:
    """A server of one shape."""

    url: str
    model: str
    shape: Shape

    @classmethod
    def at(cls, url: str, shape: Shape) -> "Target":
        with build_opener(ProxyHandler({})).open(f"{url.rstrip('/')}/v1/models", timeout=60) as response:
            return cls(url, json.load(response)["data"][0]["id"], shape)

    def bodies(self, count: int, prompt_tokens: int, output_tokens: int, fields: Json) -> list[Json]:
        """Every prompt is new, so no prefix cache helps."""
        prompts = (random.choices(range(self.shape.vocabulary), k=prompt_tokens) for _ in range(count))
        return [load.completion(self.model, prompt, output_tokens, fields) for prompt in prompts]

    def time(self, each: Load) -> float:
        """From the first request to the last byte, prompts included. Every answer's length is checked."""
        work = each.workload
        bodies = self.bodies(work.requests, work.prompt_tokens, work.output_tokens, each.fields)
        return each.figure(load.summarize(work, uvloop.run(load.drive(self.url, bodies, work.streams))))

    def count_changed_answers(self) -> int:
        """How many answers have other logprobs among many requests than alone."""
        watched, others = self.bodies(NUM_WATCHED, 100, 32, {"logprobs": 0}), self.bodies(NUM_OTHERS, 77, 40, {})

        async def logprobs(bodies: list[Json]) -> list[list[float]]:
            exchanges = await asyncio.gather(*(load.post(self.url, body) for body in bodies))
            return [_logprobs(exchange) for exchange in exchanges[-NUM_WATCHED:]]

        alone = [uvloop.run(logprobs([body]))[0] for body in watched]
        return sum(ours != again for ours, again in zip(alone, uvloop.run(logprobs(others + watched)), strict=True))


def _logprobs(exchange: load.Exchange) -> list[float]:
    parts = (choice["logprobs"] for _, event in exchange.events() for choice in event.get("choices") or [])
    if not (found := [logprob for part in parts if part for logprob in part["token_logprobs"]]):
        raise load.LoadError("an answer came without its logprobs")
    return found


@dataclass(frozen=True)
class Run:
    ours: Figures
    theirs: Figures | None
    startup_seconds: float
    num_changed: int


def measure(shape: Shape, flags: Sequence[str], rounds: int, peer: Target | None = None) -> Run:
    """The loads, and the servers, take turns."""
    with tempfile.TemporaryDirectory() as folder:
        shape.write(Path(folder))
        with servers.tailrace(folder, "--load-format", "dummy", *flags) as server:
            targets = [Target.at(server.url, shape), *filter(None, [peer])]
            figures: list[Figures] = [[[] for _ in LOADS] for _ in targets]
            for target in targets:
                target.time(LOADS[0])
            for _ in range(rounds):
                for index, each in enumerate(LOADS):
                    for target, own in zip(targets, figures, strict=True):
                        own[index].append(target.time(each))
            num_changed = targets[0].count_changed_answers()
    return Run(figures[0], figures[1] if peer else None, server.startup_seconds, num_changed)


def report(name: str, run: Run, bandwidth: float, invariant: Run | None) -> Iterator[str]:
    shape, columns = SHAPES[name], [["Load", *(each.workload.name for each in LOADS)]]
    columns.append(
        [shape.name, *(spread(runs, int(each.is_latency)) for each, runs in zip(LOADS, run.ours, strict=True))]
    )
    ours = [median(runs) for runs in run.ours]
    columns.append(
        ["Goal on an H200", *(_verdict(each, name, figure) for each, figure in zip(LOADS, ours, strict=True))]
    )
    if run.theirs:
        columns.append(["The other server, and our speed over its", *_compared(run.theirs, ours, ours_first=True)])
    if invariant:
        columns.append(
            [f"--batch-invariant (goal: {1 - INVARIANCE_GOAL:.2f}x)", *_compared(invariant.ours, ours, False)]
        )
    header, *rows = zip(*columns, strict=True)
    yield table(header, rows)

    share, goal = ours[0] * shape.bytes_per_token / bandwidth, BANDWIDTH_GOALS.get(name)
    yield f"\n- One stream reaches {share:.0%} of the bandwidth" + (f" (goal: {goal:.0%})." if goal else ".")
    top_p, top_k = (ours[0] / figure - 1 for figure in ours[1:3])
    yield f"- Top-p costs {top_p:.1%} over greedy, and {top_k:.1%} with top-k (goal: under {SAMPLING_GOAL:.0%})."
    changed = f"- Among {NUM_OTHERS} others, {run.num_changed} of {NUM_WATCHED} answers changed their logprobs"
    yield changed + (f", and {invariant.num_changed} with --batch-invariant (goal: 0)." if invariant else ".")
    yield f"- It was healthy after {run.startup_seconds:.0f} s.\n"


def _verdict(each: Load, shape_name: str, figure: float) -> str:
    if (goal := each.goals.get(shape_name)) is None:
        return ""
    return f"{goal:,g}, {'met' if each.speedup(figure, goal) >= 1 else 'missed'}"


def _compared(others: Figures, ours: list[float], ours_first: bool) -> Iterator[str]:
    for each, runs, figure in zip(LOADS, others, ours, strict=True):
        ratio = each.speedup(figure, median(runs)) if ours_first else each.speedup(median(runs), figure)
        yield f"{spread(runs, int(each.is_latency))}, {ratio:.2f}x"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--against", metavar="URL", help="another OpenAI server, of the one shape that --shapes names")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write the shapes there, for that server")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options, flags = parser.parse_known_args(arguments)
    if options.write:
        for name in options.shapes:
            SHAPES[name].write(options.write / name)
        return
    if options.against and (len(options.shapes) > 1 or urlsplit(options.against).scheme != "http"):
        parser.error("--against takes the http:// address of a server of one shape; name that shape with --shapes")
    if not torch.cuda.is_available():
        parser.exit(1, f"this needs a CUDA GPU, and torch {torch.__version__} sees none\n")
    began, failures = time.monotonic(), [] if options.skip_tests or run_tests() else ["the GPU tests"]
    bandwidth, flags = copy_bandwidth("cuda"), [*ON_A_GPU, *flags]
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. A copy moves {bandwidth / 1e9:,.0f} GB/s.\n")
    for name in options.shapes:
        try:
            run = measure(
                SHAPES[name], flags, options.rounds, options.against and Target.at(options.against, SHAPES[name])
            )
            is_first = name == options.shapes[0]
            invariant = measure(SHAPES[name], [*flags, "--batch-invariant"], options.rounds) if is_first else None
        except (servers.StartError, load.LoadError, OSError) as error:
            failures.append(f"{name}: {error}")
            continue
        print(*report(name, run, bandwidth, invariant), sep="\n", flush=True)
        if invariant and invariant.num_changed:
            failures.append(f"{name}: answers changed under --batch-invariant")
    print(f"It took {time.monotonic() - began:.0f} s.")
    if failures:
        parser.exit(1, "".join(f"FAILED: {failure}\n" for failure in failures))


if __name__ == "__main__":
    main()
