"""Kill processes of every role under load, and count what clients lose: `python -m bench.chaos`.

Real processes serve over HTTP, with one replica and with two, from a replayed trace and from real weights. Every
stream is compared with the one that the same request gave before anything was killed.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import signal
import statistics
import sys
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import count, pairwise, takewhile

import psutil
import uvloop

from bench import greedy, load, servers
from bench.report import table

ROLES = {"worker": 35, "rank": 30, "scheduler": 30, "gateway": 5}  # their shares of the kills
TRACE = [
    [[1000 + (line * 997 + step * 31 + i) % 40000 for i in range(1 + step % 3)] for step in range(40)]
    for line in range(64)
]
Choices = dict[int, list[load.Json]]


def replayed(seed: int) -> load.Json:
    body = {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": 99, "stream": True, "n": 1 + (seed % 8 == 1)}
    return body | {"stop": ["ing", "tion"] if seed % 8 == 2 else None}


def sampled(seed: int) -> load.Json:
    grammar = {"structured_outputs": {"regex": "([a-z]+ ){30}"}} if seed % 4 == 3 else {}
    return replayed(seed) | {"max_tokens": 24, "temperature": 0.8, "return_token_ids": True} | grammar


@dataclass(frozen=True)
class Setting:
    name: str
    share: float  # of the kills
    num_replicas: int
    is_replayed: bool


SETTINGS = [
    Setting("replay, 2 replicas", 0.6, 2, True),
    Setting("replay, 1 replica", 0.3, 1, True),
    Setting("weights, 2 replicas", 0.06, 2, False),
    Setting("weights, 1 replica", 0.04, 1, False),
]


@dataclass
class Kill:
    """And what became of the streams until the next one."""

    role: str
    at: float
    pause: float = 0.0  # the longest
    num_lost: int = 0
    num_wrong_bytes: int = 0


@dataclass
class Tally:
    kills: list[Kill] = field(default_factory=lambda: [Kill("none", 0.0)])
    num_done: int = 0
    peak_mb: float = 0.0
    greedy: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # their statuses

    def last_kill(self, moment: float) -> Kill:
        return self.kills[bisect_right(self.kills, moment, key=lambda kill: kill.at) - 1]

    def note(self, exchange: load.Exchange, expected: Choices) -> None:
        kill, is_whole = self.last_kill(time.perf_counter()), has_ended(exchange)
        kill.num_lost += not is_whole
        kill.num_wrong_bytes += num_wrong_bytes(choices(exchange), expected, is_whole=is_whole)
        for start, end in pairwise(moment for moment, piece in exchange.pieces if b"data:" in piece):
            kill = self.last_kill(end)
            kill.pause = max(kill.pause, end - start)
        self.num_done += 1


def has_ended(exchange: load.Exchange) -> bool:
    return b"".join(piece for _, piece in exchange.pieces).endswith(b"data: [DONE]\n\n")


def choices(exchange: load.Exchange) -> Choices:
    """Each choice's chunks. One that has another id or time than the stream's first counts as a choice of its own."""
    found: Choices = defaultdict(list)
    with suppress(load.LoadError):  # no stream began
        events = [event for _, event in exchange.events() if "error" not in event]
        for event in events:
            is_stranger = (event["id"], event["created"]) != (events[0]["id"], events[0]["created"])
            for choice in event["choices"]:
                found[-1 if is_stranger else choice["index"]].append(choice)
    return found


def num_wrong_bytes(got: Choices, expected: Choices, *, is_whole: bool) -> int:
    """From the first difference on, in text, ids and finish reasons. A stream that was cut may only be short."""

    def spelled(chunks: list[load.Json]) -> list[bytes]:
        token_ids = "".join(f"{token_id} " for chunk in chunks for token_id in chunk.get("token_ids") or ())
        fields = ("".join(chunk[name] or "" for chunk in chunks) for name in ("text", "finish_reason"))
        return [each.encode() for each in (*fields, token_ids)]

    total = 0
    for index in got.keys() | expected.keys():
        for ours, right in zip(spelled(got.get(index, [])), spelled(expected.get(index, [])), strict=True):
            num_right = len(os.path.commonprefix([ours, right]))  # noqa: RUF071 - they are no paths
            total += max(len(ours), len(right) * is_whole) - num_right
    return total


class Run:
    """One server, its clients, and the kills."""

    def __init__(self, server: servers.Tailrace, request: Callable[[int], load.Json], num_streams: int) -> None:
        self.tally = Tally()
        self._server, self._num_streams = server, num_streams
        self._bodies = [request(seed) for seed in range(min(len(TRACE), 2 * num_streams))]
        self._expected: list[Choices] = []

    async def go(self, roles: list[str], num_greedy: int) -> dict[str, str]:
        server = self._server
        exchanges = await asyncio.gather(*(load.post(server.url, body) for body in self._bodies))
        if not all(map(has_ended, exchanges)):
            raise load.LoadError("a stream failed before anything was killed")
        self._expected = list(map(choices, exchanges))
        await self._stream(iter(range(2 * self._num_streams)))  # so that memory is first read at its working size
        memory, started, killing = server.pss_mb(), time.perf_counter(), asyncio.create_task(self._kill(roles))
        beside = [asyncio.create_task(self._misbehave(name)) for name in list(greedy.CLIENTS) * num_greedy]
        beside.append(asyncio.create_task(self._watch_memory()))
        await self._stream(takewhile(lambda _: not killing.done(), count()))
        await killing
        for task in beside:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        for _ in range(100):  # the engine has yet to notice that the greedy clients have left
            await asyncio.sleep(0.1 * any(server.status()["records"].values()))
        seconds, tally = time.perf_counter() - started, self.tally
        return {
            "requests": f"{tally.num_done:,}, {self._num_streams:,} at a time, in {seconds:.0f} s",
            "memory (PSS): start, peak, end": f"{memory:.0f} MB, {tally.peak_mb:.0f} MB, {server.pss_mb():.0f} MB",
            "requests remembered at the end": str(sum(server.status()["records"].values())),
        } | {f"statuses of {name}": json.dumps(statuses) for name, statuses in sorted(tally.greedy.items())}

    async def _stream(self, numbers: Iterator[int]) -> None:
        async def one_after_another() -> None:
            for number in numbers:
                index = number % len(self._bodies)
                self.tally.note(await load.post(self._server.url, self._bodies[index]), self._expected[index])

        await asyncio.gather(*(one_after_another() for _ in range(self._num_streams)))

    async def _misbehave(self, name: str) -> None:
        while True:
            status = await greedy.CLIENTS[name](self._server.url)
            self.tally.greedy[name][status] += 1
            await asyncio.sleep(5)

    async def _watch_memory(self) -> None:
        while True:
            with suppress(psutil.Error):  # a process was killed meanwhile
                self.tally.peak_mb = max(self.tally.peak_mb, await asyncio.to_thread(self._server.pss_mb))
            await asyncio.sleep(0.5)

    async def _kill(self, roles: list[str]) -> None:
        """Each time from a whole engine, in which some stream has ended since it became whole."""
        chance, pids = random.Random(0), self._server.pids()
        for number, role in enumerate(roles):
            if number % 25 == 0:
                print(f"{time.strftime('%X')}: {number} of {len(roles)} kills", file=sys.stderr)
            num_done = self.tally.num_done
            while self.tally.num_done == num_done:
                await asyncio.sleep(0.01)
            victim = chance.choice([pid for name, pid in pids.items() if name.startswith(role)])
            self.tally.kills.append(Kill(role, time.perf_counter()))
            os.kill(victim, signal.SIGKILL)
            pids = await self._whole_engine(len(pids), victim)

    async def _whole_engine(self, num_processes: int, victim: int) -> dict[str, int]:
        while self._server.process.poll() is None:
            await asyncio.sleep(0.05)
            with suppress(OSError, HTTPException):  # the gateway died with the question
                pids = await asyncio.to_thread(self._server.pids)
                if len(pids) == num_processes and victim not in pids.values():
                    return pids
        raise load.LoadError("the engine has stopped")


def rows(setting: Setting, kills: list[Kill]) -> Iterator[list[str]]:
    for role in ("none", *ROLES):
        if own := [kill for kill in kills if kill.role == role]:
            pauses = [kill.pause for kill in own]
            counts = (
                len(own) * (role != "none"),
                sum(kill.num_lost for kill in own),
                sum(kill.num_wrong_bytes for kill in own),
            )
            yield [setting.name, role, *map(str, counts), f"{statistics.median(pauses):.2f}", f"{max(pauses):.2f}"]


def play(setting: Setting, options: argparse.Namespace) -> bool:
    """False if a byte was wrong, or a stream was lost that did not have its connection in a gateway that was killed."""
    num_kills, chance = round(options.kills * setting.share), random.Random(options.seed)
    roles = chance.choices(list(ROLES), list(ROLES.values()), k=num_kills)
    flags: list[object] = ["-dp", setting.num_replicas, "--num-postprocess-workers", 2, "--max-restarts", num_kills]
    if setting.is_replayed:
        flags += ["--max-num-seqs", 2 * options.streams, "--replay-step-ms", options.step_ms]
    else:
        flags += ["--speculative", "ngram", "--kv-cache-tokens", 8192]
    with servers.tailrace(load.SMALL, *flags, trace=TRACE if setting.is_replayed else None) as server:
        run = Run(server, replayed, options.streams) if setting.is_replayed else Run(server, sampled, 4)
        facts = uvloop.run(run.go(roles, options.greedy if setting.is_replayed else 0))
    header = ["Engine", "Killed", "Kills", "Streams lost", "Bytes wrong", "Pause, s: median", "Longest"]
    print(table(header, rows(setting, run.tally.kills)), table(["Also", ""], map(list, facts.items())), sep="\n\n")
    print(flush=True)
    return not any(kill.num_wrong_bytes or (kill.num_lost and kill.role != "gateway") for kill in run.tally.kills)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="over all four engines")
    parser.add_argument("--only", default="", help="the engines whose name has these words, such as `weights, 2`")
    parser.add_argument("--streams", type=int, default=200, help="at a time, of a replayed trace")
    parser.add_argument("--greedy", type=int, default=1, help="greedy and slow clients of each kind beside those")
    parser.add_argument("--step-ms", type=float, default=50)
    parser.add_argument("--seed", type=int, default=0, help="for the order of the roles")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    outcomes = [play(setting, options) for setting in SETTINGS if options.only in setting.name]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
