"""Embeddings through HTTP against sentence-transformers in process: `python -m bench.embeddings [MODEL] [FLAGS...]`.

The two take turns at the same passages, which are new in each round. The peer gets them all in one call, so that it can
sort them by length. Ours gets them unsorted, from the OpenAI client, which shares the cores with the server.
"""

import argparse
import math
import random
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from bench.environments import SENTENCE_TRANSFORMERS
from bench.report import spread, table
from bench.servers import ask, child, tailrace
from bench.speculation import DOCUMENT, QUESTIONS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DRIVER = Path(__file__).parent / "peers" / "sentence_transformers_driver.py"
WORDS = " ".join([DOCUMENT, *QUESTIONS]).split()
LOADS = [(32, 4), (1, 16)]  # ours: passages in a request, and requests at once
PEERS = [("float32", 32), ("float32", 8), ("bfloat16", 32), ("bfloat16", 8)]  # the first is its default


def passages(count: int, seed: int) -> list[str]:
    """From 8 to 190 words, which is up to some 240 tokens."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(8, 190))) for _ in range(count)]


def embed(client: openai.OpenAI, texts: list[str], size: int, num_clients: int) -> list[list[float]]:
    def post(start: int) -> list[list[float]]:
        return [row.embedding for row in client.embeddings.create(model="", input=texts[start : start + size]).data]

    with ThreadPoolExecutor(num_clients) as pool:
        return [vector for vectors in pool.map(post, range(0, len(texts), size)) for vector in vectors]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure embeddings through HTTP against sentence-transformers.")
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--passages", type=int, default=512, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", help="one that has sentence-transformers (default: install it)")
    options, flags = parser.parse_known_args(arguments)
    command = [options.python or SENTENCE_TRANSFORMERS.program("python"), DRIVER, options.model]
    rates, distance = defaultdict[str, list[float]](list), 0.0
    with (
        child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer,
        tailrace(options.model, "--no-enable-prefix-caching", *flags) as server,
    ):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        embed(client, passages(32, -1), *LOADS[0])
        for dtype, batch_size in PEERS:
            ask(peer, {"dtype": dtype, "batch_size": batch_size, "texts": passages(32, -1)})
        for seed in range(options.rounds):
            texts = passages(options.passages, seed)
            answers = [ask(peer, {"dtype": dtype, "batch_size": size, "texts": texts}) for dtype, size in PEERS]
            for (dtype, size), answer in zip(PEERS, answers, strict=True):
                rates[f"sentence-transformers, {dtype}, batches of {size}"].append(len(texts) / answer["seconds"])
            for size, num_clients in LOADS:
                began = time.perf_counter()
                vectors = embed(client, texts, size, num_clients)
                name = f"Tailrace, {num_clients} clients, {size} in a request"
                rates[name].append(len(texts) / (time.perf_counter() - began))
                distance = max(distance, *map(math.dist, vectors, answers[0]["vectors"]))
    peers = list(rates.values())[: len(PEERS)]
    references = peers[0], [max(each) for each in zip(*peers, strict=True)]
    rows = (
        [name, spread(ours), *(spread([a / b for a, b in zip(ours, each, strict=True)], 2) for each in references)]
        for name, ours in rates.items()
    )
    print(table(["Engine", "Passages/s", "Against the peer's default", "Against its best"], rows))
    print(f"Our vectors are within {distance:.4f} of the peer's in float32.")


if __name__ == "__main__":
    main()
