"""Kill workers and ranks under load, and count what clients lose: `python -m bench.chaos`.

Real processes serve a replayed trace over HTTP. Every stream is compared, chunk for chunk, with the one that the same
request gave before anything was killed. Greedy and slow clients keep coming beside them.
"""

import argparse
import asyncio
import os
import random
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, pairwise, takewhile

import psutil
import uvloop

from bench import greedy, load, servers
from bench.report import table

NUM_LINES = 64
STEPS = 20
KILLS_PER_RANK_KILL = 25  # the rest are of workers
TRACE = [
    [[1000 + (line * 997 + step * 31 + i) % 40000 for i in range(1 + step % 3)] for step in range(STEPS)]
    for line in range(NUM_LINES)
]


@dataclass
class Tally:
    num_done: int = 0
    num_lost: int = 0
    num_wrong: int = 0
    kills: dict[str, list[float]] = field(default_factory=lambda: {"worker": [], "rank": []})
    pauses: dict[str, float] = field(default_factory=lambda: {"none": 0.0, "worker": 0.0, "rank": 0.0})
    peak_mb: float = 0.0
    greedy: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # their statuses

    def note_pauses(self, moments: list[float]) -> None:
        """A pause is put down to a rank, or else a worker, that was killed during it or just before."""
        start, end = max(pairwise(moments), key=lambda gap: gap[1] - gap[0], default=(0.0, 0.0))
        causes = (role for role in ("rank", "worker") if any(start - 1 < at < end for at in self.kills[role]))
        cause = next(causes, "none")
        self.pauses[cause] = max(self.pauses[cause], end - start)


def request(number: int) -> load.Json:
    seed = number % NUM_LINES
    body = {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": 99, "stream": True, "n": 1 + (seed % 8 == 1)}
    return body | {"stop": ["ing", "tion"] if seed % 8 == 2 else None}


def content(exchange: load.Exchange) -> list[object] | None:
    """What must not change: each choice's chunks, under one id. None for a stream that did not end well."""
    if not b"".join(piece for _, piece in exchange.pieces).endswith(b"data: [DONE]\n\n"):
        return None
    events = [event for _, event in exchange.events()]
    num_ids = len({(event["id"], event["created"]) for event in events})
    return [num_ids, *sorted((event["choices"] for event in events), key=lambda choices: choices[0]["index"])]


async def stream_all(url: str, numbers: Iterator[int], expected: list[object], tally: Tally) -> None:
    for number in numbers:
        exchange = await load.post(url, request(number))
        if (got := content(exchange)) is None:
            tally.num_lost += 1
        else:
            tally.num_wrong += got != expected[number % NUM_LINES]
            tally.note_pauses([moment for moment, piece in exchange.pieces if b"data:" in piece])
        tally.num_done += 1


async def misbehave(url: str, name: str, tally: Tally) -> None:
    while True:
        status = await greedy.CLIENTS[name](url)
        tally.greedy[name][status] += 1
        await asyncio.sleep(1)


async def watch_memory(server: servers.Tailrace, tally: Tally) -> None:
    while True:
        with suppress(psutil.Error):  # a process was killed meanwhile
            tally.peak_mb = max(tally.peak_mb, await asyncio.to_thread(server.pss_mb))
        await asyncio.sleep(0.25)


async def whole_engine(server: servers.Tailrace, num_processes: int) -> dict[str, int]:
    while len(pids := await asyncio.to_thread(server.pids)) < num_processes:
        await asyncio.sleep(0.05)
    return pids


async def kill(server: servers.Tailrace, options: argparse.Namespace, num_processes: int, tally: Tally) -> None:
    """Evenly over the run, and each time from a whole engine."""
    chance = random.Random(0)
    for number in range(1, options.kills + 1):
        while tally.num_done < options.requests * number / (options.kills + 4):
            await asyncio.sleep(0.05)
        pids = await whole_engine(server, num_processes)
        role = "worker" if number % KILLS_PER_RANK_KILL else "rank"
        victim = chance.choice([pid for name, pid in pids.items() if name.startswith(role)])
        tally.kills[role].append(time.perf_counter())
        os.kill(victim, signal.SIGKILL)
        while victim in (await asyncio.to_thread(server.pids)).values():
            await asyncio.sleep(0.05)
    await whole_engine(server, num_processes)


async def run(server: servers.Tailrace, options: argparse.Namespace) -> bool:
    async def load_with(numbers: Iterator[int], tally: Tally) -> None:
        await asyncio.gather(*(stream_all(server.url, numbers, expected, tally) for _ in range(options.streams)))

    exchanges = await asyncio.gather(*(load.post(server.url, request(number)) for number in range(NUM_LINES)))
    expected: list[object] = list(map(content, exchanges))
    if None in expected:
        raise load.LoadError("a stream failed before anything was killed")
    await load_with(iter(range(2 * options.streams)), Tally())  # so that memory is first read at its working size
    memory, tally, started = server.pss_mb(), Tally(), time.perf_counter()
    killing = asyncio.create_task(kill(server, options, len(server.pids()), tally))
    beside = [asyncio.create_task(misbehave(server.url, name, tally)) for name in list(greedy.CLIENTS) * options.greedy]
    beside.append(asyncio.create_task(watch_memory(server, tally)))
    await load_with(takewhile(lambda number: number < options.requests or not killing.done(), count()), tally)
    await killing
    for task in beside:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    for _ in range(100):  # the engine has yet to notice that the greedy clients have left
        await asyncio.sleep(0.1 * any(server.status()["records"].values()))
    rows = {
        "requests": f"{tally.num_done:,}, {options.streams:,} at a time, in {time.perf_counter() - started:.0f} s",
        "kills": f"{len(tally.kills['worker'])} of a worker, {len(tally.kills['rank'])} of the rank",
        "streams lost": str(tally.num_lost),
        "streams with a wrong byte": str(tally.num_wrong),
        "longest pause with no kill": f"{tally.pauses['none']:.2f} s",
        "longest pause at a worker's death": f"{tally.pauses['worker']:.2f} s",
        "longest pause at the rank's death": f"{tally.pauses['rank']:.2f} s",
        "memory (PSS): start, peak, end": f"{memory:.0f} MB, {tally.peak_mb:.0f} MB, {server.pss_mb():.0f} MB",
        "requests remembered at the end": str(sum(server.status()["records"].values())),
    }
    for name, statuses in sorted(tally.greedy.items()):
        rows[f"statuses of {name}"] = ", ".join(f"{status}: {num}" for status, num in sorted(statuses.items()))
    print(table(["Chaos", "Result"], map(list, rows.items())))
    return not tally.num_lost and not tally.num_wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=100_000, help="at least: they go on until the last kill")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--greedy", type=int, default=1, help="greedy and slow clients of each kind")
    parser.add_argument("--step-ms", type=float, default=150)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = ["--num-postprocess-workers", 3, "--max-num-seqs", 2 * options.streams, "--replay-step-ms", options.step_ms]
    flags += ["--max-restarts", options.kills]
    with servers.tailrace(load.SMALL, *flags, trace=TRACE) as server:
        sys.exit(not uvloop.run(run(server, options)))


if __name__ == "__main__":
    main()
