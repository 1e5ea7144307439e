"""Each kind of family on the CPU kernels, against a Llama of its size: `python -m bench.families [SHAPE ...]`.

Both have dummy weights, and take turns. One stream is judged by its share of the memory's bandwidth, and a prompt by
its share of the arithmetic peak. Only matrices and softmax attention count as work: all else is overhead.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench import limits
from tailrace.engine.kernels import TOKENS_PER_BLOCK, Backend, select_backend
from tailrace.engine.kernels.batches import paged_batch, states_in_place
from tailrace.engine.models import SingleRank, load_model

Config = dict[str, Any]

PROMPT_TOKENS = 512  # a whole step, by default
DECODE_CONTEXT, DECODE_STEPS = 96, 12
# Dummy layers drown the embeddings, and make all tokens so alike that they choose the same few experts. With this gain
# the choices are spread evenly, which is the hardest case: a prompt reads every expert, for a few rows each.
EMBEDDING_GAIN = 1000
GOALS = {"one stream": 0.85, "prompt": 0.75}


def decoder(model_type: str, layers: int, hidden: int, mlp: int, vocabulary: int, *heads: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": model_type, "tie_word_embeddings": True, **sizes, **more}


def cut(config: Config, layers: int) -> Config:
    """The vocabulary shrinks with the layers, so that the head keeps its share of a step."""
    if layers >= config["num_hidden_layers"]:
        return config
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"]
    kinds = {"layer_types": config["layer_types"][:layers]} if "layer_types" in config else {}
    return config | kinds | {"num_hidden_layers": layers, "vocab_size": vocabulary}


def full_every(period: int, other: str, layers: int) -> list[str]:
    return [other if (index + 1) % period else "full_attention" for index in range(layers)]


# fmt: off
SHAPES = {
    "qwen3_5": decoder(  # Qwen3.5-0.8B
        "qwen3_5_text", 24, 1024, 3584, 248320, 8, 2, 256, layer_types=full_every(4, "linear_attention", 24),
        linear_num_key_heads=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
    ),
    "gemma3": decoder(  # Gemma 3 1B
        "gemma3_text", 26, 1152, 6912, 262144, 4, 1, 256, layer_types=full_every(6, "sliding_attention", 26),
        sliding_window=512,
    ),
    "qwen3_moe": cut(decoder(  # Qwen3-30B-A3B
        "qwen3_moe", 48, 2048, 6144, 151936, 32, 4, 128, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True, tie_word_embeddings=False,
    ), layers=3),
}
# fmt: on


def cost(config: Config) -> limits.Shape:
    """Of experts, only those count that a token goes through."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    recurrent = config.get("layer_types", []).count("linear_attention")
    queries, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    width = config.get("num_experts_per_tok", 0) * config.get("moe_intermediate_size", 0) or config["intermediate_size"]
    features = layers * (3 * width + config.get("num_experts", 0)) + (layers - recurrent) * 2 * (queries + kv)
    if recurrent:
        keys, values = (config[f"linear_num_{of}_heads"] * config[f"linear_{of}_head_dim"] for of in ("key", "value"))
        features += recurrent * (2 * keys + 3 * values) + (layers - recurrent) * queries  # attention has a gate
    attending = layers - recurrent
    return limits.Shape(hidden * features, hidden * config["vocab_size"], attending * queries, attending * kv)


def llama_like(config: Config) -> Config:
    """An ordinary Llama with the same depth, stream and vocabulary, and as many weights for each token."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    heads = hidden // 128
    kv_heads = next(heads // group for group in (4, 3, 2, 1) if heads % group == 0)
    mlp = (cost(config).body_weights // (layers * hidden) - 2 * 128 * (heads + kv_heads)) // 3
    return decoder("llama", layers, hidden, 64 * round(mlp / 64), config["vocab_size"], heads, kv_heads, 128)


class Contestant:
    """A model, and the times of its steps."""

    def __init__(self, config: Config, backend: Backend) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            self._model = load_model(folder, backend, SingleRank(), max_model_len=PROMPT_TOKENS, dummy=True)
        self._cost, self._blocks = cost(config), range(PROMPT_TOKENS // TOKENS_PER_BLOCK)
        self._caches = self._model.new_caches(len(self._blocks), num_state_slots=2)
        self.seconds: dict[str, list[float]] = {load: [] for load in GOALS}

    def _step(self, span: range) -> Callable[[], float]:
        sources, targets = states_in_place([span], [1])
        batch, model = paged_batch([span], [self._blocks], state_sources=sources, state_targets=targets), self._model

        def timed() -> float:
            token_ids = torch.randint(model.vocab_size, (len(span),))  # new ones, which choose other experts
            start = time.perf_counter()
            model.logits(model.forward(model.embed(token_ids).mul_(EMBEDDING_GAIN), batch, self._caches)[-1:])
            return time.perf_counter() - start

        return timed

    def take_turn(self) -> None:
        self.seconds["prompt"].append(self._step(range(PROMPT_TOKENS))())
        decode = self._step(range(DECODE_CONTEXT, DECODE_CONTEXT + 1))
        self.seconds["one stream"].append(statistics.median(decode() for _ in range(DECODE_STEPS)))

    def shares(self, load: str, bits: int, machine: dict[str, float]) -> list[float]:
        """Of each turn but the first, which touches new memory."""
        shape = self._cost
        if load == "prompt":
            operations = 2 * (
                PROMPT_TOKENS * (shape.body_weights + shape.query_width * PROMPT_TOKENS) + shape.head_weights
            )
            least = operations / max(machine.get(name, 0.0) for name in limits.USABLE_ARITHMETIC[bits])
        else:
            weight_bytes = (shape.body_weights + shape.head_weights) * bits / 8
            least = (weight_bytes + 4 * shape.kv_width * DECODE_CONTEXT) / machine["bytes"]
        return [least / seconds for seconds in self.seconds[load][1:]]


def compare(name: str, config: Config, options: argparse.Namespace, machine: dict[str, float]) -> None:
    backend = select_backend("cpu", "cpu", "auto", options.quantization, options.threads)
    pair = Contestant(config, backend), Contestant(llama_like(config), backend)
    for _ in range(1 + options.runs):
        for contestant in pair:
            contestant.take_turn()
    for load, tokens in zip(GOALS, (1, PROMPT_TOKENS), strict=True):
        shares = [each.shares(load, 8 if options.quantization else 16, machine) for each in pair]
        rates = [tokens / statistics.median(each.seconds[load][1:]) for each in pair]
        cells = [f"{rate:,.0f} ({statistics.median(share):.0%})" for rate, share in zip(rates, shares, strict=True)]
        ratios = [ours / llamas for ours, llamas in zip(*shares, strict=True)]
        ratio = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
        print(f"| {name} | {load} | {' | '.join(cells)} | {ratio} | {GOALS[load]:.0%} |", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)} (default: all)")
    parser.add_argument("--layers", type=int, help="cut each model to this many, for a shorter run")
    parser.add_argument("--runs", type=int, default=3, help="turns that each model takes, after one to warm up")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if unknown := [name for name in options.shapes if name not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]!r}; choose from {', '.join(SHAPES)}")
    if options.runs < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--runs and --layers must be at least 1")

    torch.manual_seed(0)
    machine = limits.probe()
    print(
        f"{machine['bytes'] / 1e9:.0f} GB/s, and {machine['float32'] / 1e9:.0f} billion float32 operations a second\n"
    )
    print("| Shape | Load | Tokens/s (share of the limit) | Its Llama's | Share over the Llama's | Goal |")
    print("| --- " * 6 + "|")
    for name in options.shapes or SHAPES:
        compare(name, cut(SHAPES[name], options.layers) if options.layers else SHAPES[name], options, machine)


if __name__ == "__main__":
    main()
