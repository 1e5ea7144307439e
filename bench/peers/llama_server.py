"""llama.cpp's `llama-server`, over HTTP."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from bench.environments import TRANSFORMERS, run
from bench.peers import llama_build
from bench.peers.contestant import EVERYTHING, HAS_BFLOAT16, Contestant, Running, model_folder, over_http, slug
from bench.servers import serve

# Weights, flags, and the workloads at which they were fastest in trials with AVX-512 and with AVX2.
BEST, OTHER = ("bf16", "f16") if HAS_BFLOAT16 else ("f16", "bf16")
SETTINGS = {
    16: [(BEST, "-fa on", EVERYTHING), (OTHER, "-fa on", ""), (BEST, "-fa off", ""), (BEST, "-fa on -kvu", "")],
    8: [("q8_0", "-fa on", EVERYTHING), ("q8_0", "-fa off", ""), ("q8_0", "-fa on -kvu", "")],
    4: [("q4_0", "-fa on", EVERYTHING), ("q4_k_m", "-fa on", EVERYTHING), ("q4_0", "-fa off", "")],
}


def gguf(model: str, weights: str) -> Path:
    path = llama_build.FOLDER / f"{slug(model)}-{weights}.gguf"
    if not path.exists():
        converter, unfinished = llama_build.source() / "convert_hf_to_gguf.py", path.with_suffix(".part")
        if weights.startswith("q4"):  # the converter does not write these
            run(llama_build.program("llama-quantize"), gguf(model, BEST), unfinished, weights)
        else:
            python = TRANSFORMERS.program("python")
            run(python, converter, model_folder(model), "--outtype", weights, "--outfile", unfinished)
        unfinished.rename(path)
    return path


def start(model: str, command: list[object]) -> AbstractContextManager[Running]:
    return over_http(serve(command), model)


def contestants(model: str, bits: int) -> Iterator[Contestant]:
    threads = len(os.sched_getaffinity(0))
    common = f"--host 127.0.0.1 -t {threads} -tb {threads} -np 16 -c 20480 --cache-ram 0 --no-webui --offline"
    for weights, flags, best_at in SETTINGS[bits]:
        command = [llama_build.program("llama-server"), "-m", gguf(model, weights), *common.split(), *flags.split()]
        version = f"as in llama-cpp-python {llama_build.RELEASE}"
        yield Contestant("llama.cpp", f"{weights} {flags}", bits, version, partial(start, model, command), best_at)


def perplexity(model: str, weights: str, text: str, window: int, num_windows: int) -> float:
    """By `llama-perplexity`, which scores the second half of each window."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        flags = f"-f {file.name} -c {window} --chunks {num_windows} -t {len(os.sched_getaffinity(0))} --no-escape"
        command = [llama_build.program("llama-perplexity"), "-m", gguf(model, weights), *flags.split()]
        output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)
    return float(output.rpartition("PPL = ")[2].split()[0])
