"""What a turn of a long conversation costs the host, beside vLLM's Rust front end: `python -m bench.long_chats`.

Four conversations each grow by a reply and a tool's result a turn, from about 63,000 to 84,000 tokens. The figure is
the CPU time of all of a server's processes. Tailrace replays one token, so it also pays for its scheduler, its prefix
cache and a rank; `vllm-rs render` only prepares, and writes the ids out as JSON.
"""

import json
import random
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from huggingface_hub import snapshot_download

from bench import load, servers
from bench.environments import VLLM
from bench.parts import run_parts
from bench.report import spread, table

CHAT = "/v1/chat/completions"
CONTEXT = 131072
FIRST_TURN, LAST_TURN, NUM_CHATS = 45, 60, 4
ROLES = ("gateway", "router", "worker", "scheduler", "rank")
WORDS = " ".join(topics.values()).split(" ")
Chat = list[load.Json]
Cost = dict[str, float]  # CPU milliseconds a request, by process


def conversation(seed: int) -> Chat:
    """Passages of Python's manual. Each begins with a number of its own, so that no two messages are the same."""
    dice = random.Random(seed)

    def message(role: str, num_words: int) -> load.Json:
        start = dice.randrange(len(WORDS) - num_words)
        return {"role": role, "content": " ".join([str(dice.random()), *WORDS[start : start + num_words]])}

    turns = ((message("assistant", 100), message("user", 950)) for _ in range(LAST_TURN))
    return [message("user", 50), *(each for turn in turns for each in turn)]


@contextmanager
def rust_front_end() -> Iterator[servers.Server]:
    """It takes the length of the context from the model's config, so it gets a copy with a longer one."""
    locate = "import importlib.util as u; print(u.find_spec('vllm').submodule_search_locations[0])"
    program = Path(subprocess.check_output([VLLM.program("python"), "-c", locate], text=True).strip(), "vllm-rs")
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(snapshot_download(load.SMALL, allow_patterns=["*.json"])).glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
        command = [program, "render", folder, "--served-model-name", load.SMALL, "--host", "127.0.0.1"]
        with servers.serve(command, {"HF_HUB_OFFLINE": "1"}) as server:
            yield server


def ask(server: servers.Server, route: str, messages: Chat, **fields: object) -> load.Json:
    body = json.dumps({"model": load.SMALL, "messages": messages, "max_tokens": 1, **fields}).encode()
    request = urllib.request.Request(server.url + route, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        answer: load.Json = json.load(response)
    return answer


def cost(server: servers.Server, route: str, chats: list[Chat], turns: range) -> Cost:
    with server.cpu_meter() as spent:
        for turn in turns:
            for chat in chats:
                ask(server, route, chat[: 1 + 2 * turn])
    return {name: 1000 * seconds / (len(turns) * len(chats)) for name, seconds in spent.items()}


def check_ids(server: servers.Server, chat: Chat) -> None:
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(load.SMALL, model_max_length=CONTEXT)
    expected = reference.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if ask(server, CHAT, chat, return_token_ids=True)["prompt_token_ids"] != expected:
        raise load.LoadError("the prompt's ids are not those of transformers")


def against_rust(num_runs: int) -> Iterator[str]:
    stages = {"a turn": range(FIRST_TURN + 1, LAST_TURN + 1), "a first request": range(FIRST_TURN, FIRST_TURN + 1)}
    pairs: dict[str, list[tuple[Cost, Cost]]] = {name: [] for name in stages}
    flags = "--max-model-len", CONTEXT, "--kv-cache-tokens", NUM_CHATS * CONTEXT
    with rust_front_end() as peer, servers.tailrace(load.SMALL, *flags, trace=[[[504]]]) as server:
        check_ids(server, warm_up := conversation(-1))
        ask(peer, f"{CHAT}/render", warm_up)
        for run in range(num_runs):
            chats = [conversation(2 + run * NUM_CHATS + number) for number in range(NUM_CHATS)]
            for name, turns in reversed(stages.items()):
                pairs[name].append((cost(server, CHAT, chats, turns), cost(peer, f"{CHAT}/render", chats, turns)))
        check_ids(server, chats[-1])
    header = ["CPU ms", "Tailrace", f"vllm-rs {VLLM.version('vllm')}", "Ratio", *ROLES]
    yield table(header, ([name, *_cells(runs)] for name, runs in pairs.items()))


def _cells(runs: list[tuple[Cost, Cost]]) -> Iterator[str]:
    ours, theirs = ([sum(each.values()) for each in side] for side in zip(*runs, strict=True))
    yield from (spread(ours, 1), spread(theirs, 1), spread([b / a for a, b in zip(ours, theirs, strict=True)], 2))
    for role in ROLES:
        yield f"{median(sum(ms for name, ms in each.items() if name.startswith(role)) for each, _ in runs):.1f}"


if __name__ == "__main__":
    run_parts(__doc__, {"rust": against_rust})
