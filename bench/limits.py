"""The most that this machine could do: `python -m bench.limits` prints its bytes and operations a second.

A step can be no faster than reading its weights and KV cache from memory, nor than its arithmetic at the peak rate.
Matrix units (AMX, Arm's) are not probed, so a share above 100% is possible where an engine uses them.
"""

import json
import math
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from bench.load import Workload

USABLE_ARITHMETIC = {16: ("float32", "bfloat16"), **dict.fromkeys((8, 4), ("float32", "bfloat16", "int8"))}


def probe() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return dict(json.loads(subprocess.check_output([program])))


@dataclass(frozen=True)
class Shape:
    """What a decoder's cost depends on."""

    body_weights: int  # every token passes through these
    head_weights: int  # only a token that is sampled from does
    query_width: int  # summed over the layers
    kv_width: int

    @classmethod
    def read(cls, folder: Path) -> "Shape":
        config, body = json.loads((folder / "config.json").read_text()), 0
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                names = [name for name in list(file.keys()) if ".layers." in name]
                body += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        heads = config["num_attention_heads"]
        head_width = config["num_hidden_layers"] * (config.get("head_dim") or config["hidden_size"] // heads)
        kv_heads = config.get("num_key_value_heads", heads)
        return cls(body, config["vocab_size"] * config["hidden_size"], heads * head_width, kv_heads * head_width)


def limit(shape: Shape, workload: Workload, bits: int, machine: dict[str, float]) -> float:
    """Tokens a second, as the workload counts them, if every step ran at the machine's limit."""
    peak = max(machine.get(name, 0.0) for name in USABLE_ARITHMETIC[bits])
    weight_bytes = (shape.body_weights + shape.head_weights) * bits / 8

    def step_seconds(new_tokens: int, context: float) -> float:
        operations = new_tokens * (2 * shape.body_weights + 4 * shape.query_width * context) + 2 * shape.head_weights
        kv_bytes = 2 * shape.kv_width * context * 2
        streams = workload.streams
        return max(streams * operations / peak, (weight_bytes + streams * kv_bytes) / machine["bytes"])

    prompt = workload.prompt_tokens
    wave = step_seconds(prompt, prompt / 2) + sum(step_seconds(1, prompt + n) for n in range(1, workload.output_tokens))
    return workload.counted_tokens / (wave * workload.requests / workload.streams)


if __name__ == "__main__":
    print(json.dumps(probe()))
