"""What reasoning and a tool call cost a worker, as a multiple of a plain chat's token: `python -m bench.dialects`.

A replayed trace stands in for the model, a token a step. The tokenizer has none of the dialects' tags, so each takes
several tokens, which is the harder case. The calls are checked once the clock has stopped.
"""

import argparse
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from statistics import median

from bench import load, servers
from bench.report import table
from bench.wire import Wire
from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.dialects.table import DIALECTS

STREAMS = 64
PROSE = " ".join(topics["execmodel"].encode("ascii", "ignore").decode().split()).replace("*", "")
TYPES = {"path": "string", "content": "string", "line": "integer", "is_dry_run": "boolean", "tags": "array"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
CODE = inspect.getsource(textwrap.indent).rpartition('"""')[2] + inspect.getsource(textwrap.TextWrapper._split)[:450]
ARGUMENTS: dict[str, load.Json] = {
    "a file": {"path": "src/wrap.py", "content": CODE},
    "short values": {"path": "src/wrap.py", "line": 120, "is_dry_run": False, "tags": list("abcdefghijklmnop")},
}
_prompts = cache(load.Prompts)
ASKED = [{"role": "user", "content": "Go on."}]


@dataclass(frozen=True)
class Api:
    route: str
    body: load.Json
    arguments_in: Callable[[load.Json], str]  # one event's piece of them


def _in_chat(event: load.Json) -> str:
    return "".join(call["function"]["arguments"] for call in event["choices"][0]["delta"].get("tool_calls", ()))


APIS = {
    "Chat": Api(
        "/v1/chat/completions",
        {"messages": ASKED, "tools": [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]},
        _in_chat,
    ),
    "Responses": Api(
        "/v1/responses",
        {"input": ASKED, "tools": [{"type": "function", "name": "edit", "parameters": SCHEMA}]},
        lambda event: event["delta"] if event["type"] == "response.function_call_arguments.delta" else "",
    ),
    "Messages": Api(
        "/v1/messages",
        {"messages": ASKED, "max_tokens": 4000, "tools": [{"name": "edit", "input_schema": SCHEMA}]},
        lambda event: event.get("delta", {}).get("partial_json", ""),
    ),
}


def encode(text: str) -> list[int]:
    return list(_prompts(load.SMALL).tokenizer.encode(text).ids)


def serve(token_ids: list[int], *flags: str) -> AbstractContextManager[servers.Tailrace]:
    flags += "--num-postprocess-workers", "1"
    return servers.tailrace(load.SMALL, "--max-num-seqs", STREAMS, *flags, trace=[[[token] for token in token_ids]])


def play(server: servers.Tailrace, route: str, body: load.Json) -> tuple[float, Wire]:
    """The worker's CPU seconds, and what has arrived."""
    with Wire(server.status()["endpoint"]) as wire, server.cpu_meter() as spent:
        wire.send(route, [body | {"model": load.SMALL, "stream": True}] * STREAMS)
        wire.wait()
    return spent["worker 0"], wire


def ratios(dialect: Dialect, arguments: load.Json, plain: servers.Tailrace, num_runs: int) -> Iterator[float]:
    """For each API. Each run is paired with one of plain chats that are as long."""
    reasoning = dialect if dialect.thought else choose_dialect("reasoning", "think", None)
    assert reasoning is not None and reasoning.thought is not None
    call = dialect.calls[0].write([("edit", arguments)])
    thought = reasoning.thought.opening + PROSE[:600] + reasoning.thought.closing
    token_ids = encode(thought + call)
    with serve(token_ids, "--tool-call-parser", dialect.names[0], "--reasoning-parser", reasoning.names[0]) as server:
        for api in APIS.values():
            measured = []
            for _ in range(num_runs + 1):  # the first warms up
                seconds, wire = play(server, api.route, api.body)
                plain_seconds, _ = play(plain, APIS["Chat"].route, {"messages": ASKED, "max_tokens": len(token_ids)})
                measured.append(seconds / plain_seconds)
            if any(json.loads("".join(map(api.arguments_in, events))) != arguments for events in wire.events()):
                raise load.LoadError(f"a call through {api.route} is not the trace's")
            yield median(measured[1:])


def main() -> None:
    known = {dialect.names[0]: dialect for dialect in DIALECTS if dialect.calls}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dialects", nargs="*", metavar="DIALECT", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="repeats of each measurement")
    options = parser.parse_args()
    if options.runs < 1 or not known.keys() >= set(options.dialects):
        parser.error(f"--runs must be at least 1, and each dialect one of {', '.join(known)}")
    rows = []
    with serve(encode(PROSE)) as plain:
        for name in options.dialects or known:
            measured = (
                each for given in ARGUMENTS.values() for each in ratios(known[name], given, plain, options.runs)
            )
            rows.append([f"`{name}`", *(f"{ratio:.2f}" for ratio in measured)])
    print(table(["Dialect", *(f"{api}, {kind}" for kind in ARGUMENTS for api in APIS)], rows))


if __name__ == "__main__":
    main()
