"""The peers' Python environments. Each has a folder of its own, and a finished step is never repeated.

`python -m bench.environments NAME...` installs them ahead of a run.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOME = Path(__file__).parent / ".peers"
TORCH = "torch==2.13.0"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CI": "true",
}  # CI: OpenVINO's


def run(*command: str | Path) -> None:
    """Run a set-up step, keeping standard output for results."""
    subprocess.run([str(part) for part in command], env=os.environ | NO_TELEMETRY, stdout=sys.stderr, check=True)


@dataclass(frozen=True)
class Environment:
    name: str
    packages: str
    bare_packages: str = ""  # without their dependencies, which would bring a CUDA torch

    def program(self, name: str) -> Path:
        """The path of one of the environment's commands, installed first if need be."""
        folder = HOME / self.name
        stamp, wanted = folder / "installed.txt", f"{self.packages} {self.bare_packages}"
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"installing {self.name} into {folder}", file=sys.stderr)
            run(sys.executable, "-m", "venv", folder)
            install = (folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile")
            run(*install, TORCH, *self.packages.split())
            if self.bare_packages:
                run(*install, "--no-deps", *self.bare_packages.split())
            stamp.write_text(wanted)
        return folder / "bin" / name

    def version(self, package: str) -> str:
        code = f"import importlib.metadata as m; print(m.version({package!r}))"
        return subprocess.check_output([self.program("python"), "-c", code], text=True).strip()


TRANSFORMERS = Environment(  # llama.cpp's converter runs here too, and needs sentencepiece
    "transformers", "transformers==5.27.1 accelerate fastapi httptools openai requests sentencepiece uvicorn uvloop"
)
OPENVINO = Environment(
    "openvino",
    "openvino-genai transformers<5.6 huggingface-hub<1.22 optimum~=2.3.0 nncf requests pillow",
    bare_packages="optimum-intel==2.2.0",
)
VLLM = Environment(
    "vllm",
    "transformers==5.27.1 fastapi<0.137 llguidance~=1.7.0 aiohttp blake3 cachetools cbor2 cloudpickle einops ijson "
    "jsonschema msgspec openai orjson oss-harmony partial-json-parser pillow prometheus_client psutil py-cpuinfo "
    "pybase64 python-json-logger pyzmq requests uvloop",
    bare_packages="vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11",
)
SENTENCE_TRANSFORMERS = Environment("sentence-transformers", "transformers==5.27.1 sentence-transformers==6.3.0")

if __name__ == "__main__":
    known = {environment.name: environment for environment in (TRANSFORMERS, OPENVINO, VLLM, SENTENCE_TRANSFORMERS)}
    for name in sys.argv[1:] or known:
        known[name].program("python")
