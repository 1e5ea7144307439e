"""What a node says of itself when it connects, and why the launcher may turn it away."""

import os
import socket
from importlib import metadata
from typing import Any

from msgspec.structs import asdict

from tailrace.ipc.checkpoint import config_digest
from tailrace.ipc.control import Start
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.nodes import Offer, OfferRanks, OfferWorkers
from tailrace.ipc.settings import ABOUT, Settings
from tailrace.launcher.multinode.topology import Task


def hello_with_ranks(task: Task, settings: Settings, model: ModelInfo | None, problem: str | None) -> OfferRanks:
    return OfferRanks(
        version=metadata.version("tailrace"),
        host=socket.gethostname(),
        node_rank=task.index,
        nnodes=task.count,
        settings=_non_default(settings),
        config_digest=config_digest(model.folder).hex() if model else "",
        problem=problem,
    )


def hello_with_workers(count: int) -> OfferWorkers:
    return OfferWorkers(
        version=metadata.version("tailrace"), host=socket.gethostname(), count=count, installed_plugins=_plugins()
    )


def refusal(hello: Offer, start: Start, task: Task | None) -> str | None:
    """Why this node cannot join, or None if it can."""
    if hello.version != (version := metadata.version("tailrace")):
        return f"{hello.host} has Tailrace {hello.version}, and the engine has {version}"
    if isinstance(hello, OfferRanks):
        return _refusal_of_ranks(hello, start, task)
    if start.settings.worker_endpoint is None:
        return "the engine takes no workers: it was started without --worker-endpoint"
    if different := set(hello.installed_plugins) ^ set(_plugins()):
        return f"these plugins are installed on only one of {hello.host} and the engine's host: {sorted(different)}"
    return None


def _refusal_of_ranks(hello: OfferRanks, start: Start, task: Task | None) -> str | None:
    node = f"node {hello.node_rank} ({hello.host})"
    count = task.count if task else 1
    if hello.nnodes != count or not 0 < hello.node_rank < count:
        return f"{node} was started as one of {hello.nnodes} hosts, and the first as one of {count}"
    if hello.problem:
        return f"{node}: {hello.problem}"
    if hello.config_digest != config_digest(start.model.folder).hex():
        return f"{node} has another model: its config.json differs from the first host's"
    ours = _comparable(start.settings)
    for name, value in hello.settings.items():
        if value != ours.get(name):
            return f"--{name.replace('_', '-')} is {value} on {node}, but {ours.get(name)} on the first host"
    return None


def _non_default(settings: Settings) -> dict[str, Any]:
    defaults = _comparable(Settings(model=""))
    return {name: value for name, value in _comparable(settings).items() if value != defaults[name]}


def _comparable(settings: Settings) -> dict[str, Any]:
    """Each host has its own path to a trace, but either all of them replay one or none does."""
    compared = {name: value for name, value in asdict(settings).items() if ABOUT[name].hosts == "agree"}
    return compared | {"replay": "given" if settings.replay else "not given"}


def _plugins() -> list[str]:
    """Those that a worker loads without being told to."""
    switched_on = [
        f"FD_PLUGINS={name}" for name in os.environ.get("FD_PLUGINS", "").replace(" ", "").split(",") if name
    ]
    return [point.value for point in metadata.entry_points(group="tailrace.plugins")] + switched_on
