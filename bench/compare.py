"""Tailrace beside its peers on this machine: `python -m bench.compare`.

The first run installs the peers under bench/.peers, which needs cmake and several GB. Engines take turns: each round
starts every one afresh, alone on the machine, so drift touches all alike. A peer that fails is reported, not skipped.
"""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench import chart, limits, load, report, servers
from bench.peers import llama_server, openvino_genai, transformers_serve
from bench.peers.contestant import EVERYTHING, Contestant, Running, model_folder, over_http


def start_tailrace(model: str, flags: list[str]) -> AbstractContextManager[Running]:
    return over_http(servers.tailrace(model, *flags), model)


def tailrace(model: str, bits: int) -> Iterator[Contestant]:
    settings, flags = ("default", []) if bits == 16 else (f"int{bits}", ["--quantization", f"int{bits}"])
    yield Contestant(report.OURS, settings, bits, version("tailrace"), partial(start_tailrace, model, flags))


ENGINES: dict[str, Callable[[str, int], Iterator[Contestant]]] = {
    "tailrace": tailrace,
    "llama.cpp": llama_server.contestants,
    "openvino": openvino_genai.contestants,
    "transformers": transformers_serve.contestants,
}


def take_turn(contestant: Contestant, workloads: Sequence[load.Workload], prompts: load.Prompts) -> load.Json:
    its_own = [workload for workload in workloads if workload.name in contestant.best_at]
    launched = time.perf_counter()
    with contestant.start() as running:
        running.measure(load.FIRST_TOKEN, prompts)
        startup_seconds = time.perf_counter() - launched
        running.measure(load.WARM_UP, prompts)
        results = {workload.name: asdict(running.measure(workload, prompts)) for workload in its_own}
        return {"startup_seconds": startup_seconds, "pss_mb": servers.pss_mb(running.pid), "workloads": results}


def processor_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def describe(model: str, workloads: Sequence[load.Workload], precisions: Sequence[int]) -> load.Json:
    rates, shape = limits.probe(), limits.Shape.read(model_folder(model))
    return {
        "model": model,
        "machine": {"processor": processor_name(), "cores": len(os.sched_getaffinity(0)), "per_second": rates},
        "workloads": [asdict(workload) for workload in workloads],
        "limits": {str(bits): {w.name: limits.limit(shape, w, bits, rates) for w in workloads} for bits in precisions},
    }


def play_rounds(
    contestants: Sequence[Contestant], workloads: Sequence[load.Workload], prompts: load.Prompts, num_rounds: int
) -> Iterator[list[load.Json]]:
    """The entries so far, after each turn."""
    entries: list[load.Json] = [
        {"engine": c.engine, "settings": c.settings, "bits": c.bits, "version": c.version, "runs": [], "errors": []}
        for c in contestants
    ]
    for number in range(num_rounds):
        for contestant, entry in zip(contestants, entries, strict=True):
            if number and contestant.runs_once:
                continue
            label, started = f"round {number + 1}, {contestant.engine} ({contestant.settings})", time.perf_counter()
            try:
                entry["runs"].append(run := take_turn(contestant, workloads, prompts))
                outcome = ", ".join(f"{name} {r['tokens_per_second']:.0f}" for name, r in run["workloads"].items())
            except (load.LoadError, servers.StartError, OSError) as error:
                entry["errors"].append(outcome := str(error))
            print(f"{label}: {outcome} [{time.perf_counter() - started:.0f} s]", file=sys.stderr)
            yield entries


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = [name for name in ENGINES if name != "tailrace"]
    parser.add_argument("--model", default=load.SMALL, help="a Llama-family hub name or folder")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="with no name: Tailrace alone")
    parser.add_argument("--precision", nargs="+", type=int, choices=(16, 8, 4), default=[16, 8], help="bits a weight")
    parser.add_argument("--workloads", nargs="+", choices=load.WORKLOADS, default=list(load.WORKLOADS))
    parser.add_argument("--short", action="store_true", help="one request a stream in place of two, for a large model")
    parser.add_argument("--runs", type=int, default=3, help="rounds; transformers plays only the first")
    parser.add_argument(
        "--all-settings", action="store_true", help="try every setting of each peer in every workload and round"
    )
    parser.add_argument("--json", type=Path, help="write the results here after each turn (default: print them)")
    parser.add_argument("--chart", type=Path, help="draw the results in this SVG file")
    options = parser.parse_args(arguments)
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, and is {options.runs}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    workloads = [load.WORKLOADS[name] for name in options.workloads]
    workloads = [replace(each, requests=each.streams) if options.short else each for each in workloads]
    contestants = [
        replace(contestant, best_at=EVERYTHING, runs_once=False) if options.all_settings else contestant
        for bits in options.precision
        for name in ["tailrace", *options.peers]
        for contestant in ENGINES[name](options.model, bits)
        if options.all_settings or any(workload in contestant.best_at for workload in options.workloads)
    ]
    results = describe(options.model, workloads, options.precision)
    for results["entries"] in play_rounds(contestants, workloads, load.Prompts(options.model), options.runs):
        results["ratios"] = report.ratios(results)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results))
    if not options.json:
        print(json.dumps(results))
    if options.chart:
        options.chart.write_text(chart.svg(results))
    sys.exit(any(entry["errors"] for entry in results["entries"]))


if __name__ == "__main__":
    main()
