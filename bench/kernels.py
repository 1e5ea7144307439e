"""The CPU kernels under a real model, with no server around them: `python -m bench.kernels [MODEL]`.

Each row is the median time of one kind of step.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from tailrace.engine.kernels import TOKENS_PER_BLOCK, Backend, PagedBatch, batches, select_backend
from tailrace.engine.kernels.caches import BlockCache
from tailrace.engine.kernels.select import QUANTIZATIONS
from tailrace.engine.models import Model, SingleRank, load_model
from tailrace.ipc.cache_spec import State

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CONTEXT = 4096


@dataclass(frozen=True)
class Shape:
    name: str
    sequences: int
    new_tokens: int
    context: int


SHAPES = [
    Shape("decode", 1, 1, 96),
    Shape("decode, long context", 1, 1, MAX_CONTEXT),
    Shape("decode, 16 streams", 16, 1, 192),
    Shape("prefill", 1, 512, 512),
    Shape("prefill, long context", 1, 512, MAX_CONTEXT),
]


def model_folder(model: str) -> Path:
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def paged_batch(sequences: int, new_tokens: int, context: int) -> PagedBatch:
    """Sequences of one length, whose blocks lie end to end."""
    blocks = -(-context // TOKENS_PER_BLOCK)
    tables = [range(start, start + blocks) for start in range(0, sequences * blocks, blocks)]
    return batches.paged_batch([range(context - new_tokens, context)] * sequences, tables)


def median_ms(action: Callable[[], object], seconds: float) -> float:
    action()
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def make_step(model: Model, shape: Shape) -> Callable[[], torch.Tensor]:
    batch = paged_batch(shape.sequences, shape.new_tokens, shape.context)
    blocks = batch.block_tables[0].flatten()
    caches = model.new_caches(len(blocks))
    # Pages never written would all be the system's one page of zeros, and always in the processor's cache.
    for spec, cache in zip(model.cache_specs, caches, strict=True):
        assert isinstance(cache, BlockCache) and not isinstance(spec, State)
        contents = torch.randn(cache.read_blocks(blocks, 0).shape)
        for kv_head in range(len(model.kv_heads(spec))):
            cache.write_blocks(blocks, kv_head, contents)
    token_ids = torch.randint(model.vocab_size, batch.positions.shape)

    def step() -> torch.Tensor:
        hidden = model.forward(model.embed(token_ids), batch, caches)
        return model.logits(hidden[-shape.sequences :])

    return step


def sampling_ms(backend: Backend, logits: torch.Tensor, temperature: float, top_k: int, top_p: float) -> float:
    settings = [torch.full((len(logits),), value) for value in (temperature, top_k, top_p, 0.0, 0.5)]
    settings[1] = settings[1].int()
    return median_ms(lambda: backend.sample(logits, *settings), 0.1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "plain"])
    parser.add_argument("--quantization", choices=QUANTIZATIONS)
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1, help="spent on each row")
    options = parser.parse_args()

    torch.manual_seed(0)
    backend = select_backend(
        options.backend, "cpu", "auto", options.quantization, options.threads, kv_cache_dtype=options.kv_cache_dtype
    )
    model = load_model(model_folder(options.model), backend, SingleRank(), max_model_len=MAX_CONTEXT)
    times = {shape.name: median_ms(make_step(model, shape), options.seconds) for shape in SHAPES}
    for shape in SHAPES:
        tokens_per_second = 1000 * shape.sequences * shape.new_tokens / times[shape.name]
        print(f"{shape.name:24}{times[shape.name]:9.2f} ms {tokens_per_second:7.0f} tokens/s")

    logits = make_step(model, SHAPES[2])()
    greedy = sampling_ms(backend, logits, 0.0, 0, 1.0)
    for name, top_k, top_p in [("temperature", 0, 1.0), ("top-p", 0, 0.95), ("top-k and top-p", 50, 0.95)]:
        extra = sampling_ms(backend, logits, 0.9, top_k, top_p) - greedy
        print(f"{name:24}{extra:9.2f} ms {extra / (times[SHAPES[2].name] + greedy):7.1%} over greedy, 16 streams")


if __name__ == "__main__":
    main()
