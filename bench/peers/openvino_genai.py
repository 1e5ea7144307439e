"""OpenVINO GenAI, in a process of its own. It has no server, so it pays nothing for HTTP or for detokenizing."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import load
from bench.environments import HOME, OPENVINO, run
from bench.peers.contestant import EVERYTHING, HAS_BFLOAT16, Contestant, Running, model_folder, slug
from bench.servers import Child, ask, child

DRIVER = Path(__file__).with_name("openvino_driver.py")
WEIGHTS = {16: "fp16", 8: "int8"}
# Properties of its CPU plugin. By default it computes in bfloat16 where the CPU can, and keeps an 8-bit KV cache.
# BEST_AT has the workloads at which each was fastest in trials with AVX-512 and with AVX2.
PROPERTIES: dict[str, dict[str, str]] = {"defaults": {}}
if HAS_BFLOAT16:
    PROPERTIES["bf16 cache"] = {"KV_CACHE_PRECISION": "bf16"}
    PROPERTIES["f32 arithmetic"] = {"INFERENCE_PRECISION_HINT": "f32"}
    BEST_AT = {16: {"bf16 cache": "BATCH PREFILL", "f32 arithmetic": "SINGLE"}, 8: {"bf16 cache": EVERYTHING}}
else:
    PROPERTIES["f16 cache"] = {"KV_CACHE_PRECISION": "f16"}
    PROPERTIES["f32 cache"] = {"KV_CACHE_PRECISION": "f32"}
    BEST_AT = {16: {"f16 cache": EVERYTHING}, 8: {"f16 cache": EVERYTHING}}


def exported(model: str, weights: str) -> Path:
    folder = HOME / "openvino-models" / f"{slug(model)}-{weights}"
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.part")
        flags = ("--task", "text-generation-with-past", "--weight-format", weights)
        run(OPENVINO.program("optimum-cli"), "export", "openvino", "-m", model_folder(model), *flags, unfinished)
        unfinished.rename(folder)
    return folder


@dataclass(frozen=True)
class Driver:
    process: Child

    @property
    def pid(self) -> int:
        return self.process.pid

    def measure(self, workload: load.Workload, prompts: load.Prompts) -> load.Result:
        job = {"prompts": prompts.texts(workload), "streams": workload.streams, "max_tokens": workload.output_tokens}
        return load.summarize(workload, [load.Timeline(**fields) for fields in ask(self.process, job)])


@contextmanager
def start(folder: Path, properties: dict[str, str]) -> Iterator[Running]:
    command = [OPENVINO.program("python"), "-P", DRIVER, folder, json.dumps(properties)]
    with child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process)


def contestants(model: str, bits: int) -> Iterator[Contestant]:
    if bits not in WEIGHTS:
        return
    folder, version = exported(model, WEIGHTS[bits]), OPENVINO.version("openvino-genai")
    for name, properties in PROPERTIES.items():
        settings, best_at = f"{WEIGHTS[bits]}, {name}", BEST_AT[bits].get(name, "")
        yield Contestant("OpenVINO", settings, bits, version, partial(start, folder, properties), best_at)
