"""What a node says of itself when it connects, and why the launcher may turn it away."""

import os
import socket
from importlib import metadata
from typing import Any

from msgspec.structs import asdict

from tailrace.ipc.about import flag_of
from tailrace.ipc.control import Start
from tailrace.ipc.nodes import Digests, Offer, OfferRanks, OfferWorkers
from tailrace.ipc.settings import ABOUT, Settings
from tailrace.launcher.multinode.model_copy import ModelCopy
from tailrace.launcher.multinode.topology import Task


def hello_with_ranks(task: Task, settings: Settings, copy: ModelCopy | None, problem: str | None) -> OfferRanks:
    return OfferRanks(
        version=metadata.version("tailrace"),
        host=socket.gethostname(),
        node_rank=task.index,
        nnodes=task.count,
        job_ids=task.job_ids,
        is_by_hand=task.is_by_hand,
        settings=_non_default(settings),
        stamps=copy.stamps if copy else {},
        problem=problem,
    )


def hello_with_workers(count: int) -> OfferWorkers:
    return OfferWorkers(
        version=metadata.version("tailrace"), host=socket.gethostname(), count=count, installed_plugins=_plugins()
    )


def refusal(hello: Offer, start: Start, task: Task | None) -> str | None:
    """Why this node cannot join, or None if it can, provided that it has the same model."""
    if isinstance(hello, OfferRanks) and task and _is_of_another_job(hello, task):
        return (
            f"{_title(hello)} is of another job: it has {_spell(hello.job_ids)}, and the first host has "
            f"{_spell(task.job_ids)}; give each job a --master-port of its own"
        )
    if hello.version != (version := metadata.version("tailrace")):
        return f"{hello.host} has Tailrace {hello.version}, and the engine has {version}"
    if isinstance(hello, OfferRanks):
        return _refusal_of_ranks(hello, start, task)
    if start.settings.worker_endpoint is None:
        return "the engine takes no workers: it was started without --worker-endpoint"
    if different := set(hello.installed_plugins) ^ set(_plugins()):
        return f"these plugins are installed on only one of {hello.host} and the engine's host: {sorted(different)}"
    return None


def refusal_of_model(hello: OfferRanks, names: list[str], ours: dict[str, str], theirs: Digests) -> str | None:
    """By the digests of the files that are in doubt."""
    if theirs.problem:
        return f"{_title(hello)}: {theirs.problem}"
    for name in names:
        if name not in ours or name not in theirs.by_name:
            return (
                f"{_title(hello)} has another model: the {name} is {'missing there' if name in ours else 'there alone'}"
            )
        if ours[name] != theirs.by_name[name]:
            return f"{_title(hello)} has another model: its {name} differs from the first host's"
    return None


def is_awaited(hello: Offer, task: Task | None) -> bool:
    """Whether it is one of this very job's tasks, so that no other would come in its place if it were turned away."""
    if not isinstance(hello, OfferRanks) or task is None:
        return False
    return hello.job_ids == task.job_ids and hello.launch_id is None


def _is_of_another_job(hello: OfferRanks, task: Task) -> bool:
    """A host that is started by hand may take the place of one of a job's tasks, unless it is in another job itself."""
    if hello.is_by_hand:
        return any(task.job_ids.get(name, value) != value for name, value in hello.job_ids.items())
    return hello.job_ids != task.job_ids


def _title(hello: OfferRanks) -> str:
    return f"node {hello.node_rank} ({hello.host})"


def _spell(job_ids: dict[str, str]) -> str:
    return " and ".join(f"{name}={value}" for name, value in job_ids.items()) or "no job's variables"


def _refusal_of_ranks(hello: OfferRanks, start: Start, task: Task | None) -> str | None:
    node = _title(hello)
    count = task.count if task else 1
    if hello.nnodes != count or not 0 < hello.node_rank < count:
        return f"{node} was started as one of {hello.nnodes} hosts, and the first as one of {count}"
    if hello.launch_id not in (None, start.launch_id):  # its ranks would load that engine's weights and adapters
        return f"{node} served an earlier engine at this address, which is gone; start that host again"
    if hello.problem:
        return f"{node}: {hello.problem}"
    ours = _comparable(start.settings)
    for name, value in hello.settings.items():
        if value != ours.get(name):
            return f"{flag_of(name)} is {value} on {node}, but {ours.get(name)} on the first host"
    return None


def _non_default(settings: Settings) -> dict[str, Any]:
    """And those from which each host works out its own share of the ranks, which cannot be left to the first."""
    defaults, layout = _comparable(Settings(model="")), ("tensor_parallel_size", "data_parallel_size")
    return {name: value for name, value in _comparable(settings).items() if value != defaults[name] or name in layout}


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
