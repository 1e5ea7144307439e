"""What the comparison needs of an engine: start it, run a workload, weigh it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from huggingface_hub import snapshot_download

from bench import load
from bench.servers import Server

EVERYTHING = " ".join(load.WORKLOADS)
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()  # the peers' best settings depend on it


class Running(Protocol):
    @property
    def pid(self) -> int: ...

    def measure(self, workload: load.Workload, prompts: load.Prompts) -> load.Result: ...


@dataclass(frozen=True)
class Contestant:
    """One engine at one choice of settings."""

    engine: str
    settings: str
    bits: int  # the class that it competes in: 16, 8 or 4
    version: str
    start: Callable[[], AbstractContextManager[Running]]
    best_at: str = EVERYTHING  # the workloads at which no other of the engine's settings was faster
    runs_once: bool = False  # for a peer whose turn takes as long as all the others' together


@dataclass(frozen=True)
class OverHttp:
    server: Server
    model: str
    fields: load.Json | None

    @property
    def pid(self) -> int:
        return self.server.process.pid

    def measure(self, workload: load.Workload, prompts: load.Prompts) -> load.Result:
        return load.measure(self.server.url, self.model, workload, prompts, self.fields)


@contextmanager
def over_http(
    serving: AbstractContextManager[Server], model: str, fields: load.Json | None = None
) -> Iterator[Running]:
    with serving as server:
        yield OverHttp(server, model, fields)


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja", "tokenizer.model"]))


def slug(model: str) -> str:
    """A file name for what is converted from `model`."""
    return model.strip("/").replace("/", "--")
