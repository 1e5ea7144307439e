"""`transformers serve`, over HTTP. It has no 8-bit weights on a CPU, and competes with its faster float type."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

from bench.environments import TRANSFORMERS
from bench.peers.contestant import EVERYTHING, HAS_BFLOAT16, Contestant, Running, over_http
from bench.servers import serve

BEST, OTHER = ("bfloat16", "float32") if HAS_BFLOAT16 else ("float32", "bfloat16")
SETTINGS = {16: [(BEST, EVERYTHING), (OTHER, "")], 8: []}
BATCHING = "--continuous-batching --cb-block-size 32 --cb-num-blocks 640 --cb-max-batch-tokens 512"
NEVER_STOP = {"ignore_eos": None, "generation_config": '{"eos_token_id": -1}'}


def start(model: str, dtype: str) -> AbstractContextManager[Running]:
    flags = f"--host 127.0.0.1 --device cpu --dtype {dtype} {BATCHING}"
    return over_http(serve([TRANSFORMERS.program("transformers"), "serve", model, *flags.split()]), model, NEVER_STOP)


def contestants(model: str, bits: int) -> Iterator[Contestant]:
    for dtype, best_at in SETTINGS.get(bits, []):
        yield Contestant(
            "transformers",
            dtype,
            bits,
            TRANSFORMERS.version("transformers"),
            partial(start, model, dtype),
            best_at,
            runs_once=True,
        )
