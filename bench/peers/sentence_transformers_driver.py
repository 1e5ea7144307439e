"""Runs in sentence-transformers' environment: `SentenceTransformer.encode` in process, on every core.

Each line of input is a job; each line of output, the seconds that it took and its first vectors.
"""

import json
import sys
import time

import torch
from sentence_transformers import SentenceTransformer


def main() -> None:
    models = {
        dtype: SentenceTransformer(sys.argv[1], device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
        for dtype in ("float32", "bfloat16")
    }
    for job in map(json.loads, sys.stdin):
        began = time.perf_counter()
        vectors = models[job["dtype"]].encode(job["texts"], batch_size=job["batch_size"])
        print(json.dumps({"seconds": time.perf_counter() - began, "vectors": vectors[:8].tolist()}), flush=True)


if __name__ == "__main__":
    main()
