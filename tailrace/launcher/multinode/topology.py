"""Which of several tasks this process is, by its flags or by the variables of torchrun, mpirun or srun.

The first task runs the engine, and the user's program. Each of the others holds an equal share of the ranks.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tailrace.ipc.settings import Settings

Variables = Mapping[str, str]

_DEFAULT_PORT = 29501
_LAST_SLURM_STEP = 0xFFFFFFF0  # the ids above it are those of a batch script or of salloc's shell
# A task's index and their number, then the same among those on its host. The innermost launcher comes first.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_OF_A_TASK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC_|OMPI_|PMIX?_|MPI_LOCAL|SLURM_STEP).*"
    r"|SLURM_(PROCID|LOCALID|NTASKS|NPROCS)"
)
_has_used_the_job = False


@dataclass(frozen=True)
class _TaskLayout:
    """A task's index and the number of tasks, in the whole job and on its host."""

    index: int
    count: int
    local_index: int = 0
    local_count: int = 1


@dataclass(frozen=True)
class Task:
    """This process's part in an engine of several hosts or tasks: where the first one is, and which ranks it holds."""

    index: int
    count: int
    master_addr: str
    master_port: int
    ranks: range
    first_local_rank: int  # among the ranks that share this task's devices
    num_local_ranks: int
    spans_hosts: bool


def serve_if_not_first(settings: Settings) -> None:
    """On every task but the first, this process becomes that task's launcher, and never returns."""
    global _has_used_the_job
    task = find_task(settings)
    if task is None:
        return
    if task.index == 0:
        if _has_used_the_job and settings.node_rank is None:
            raise ValueError("a job's other tasks serve one engine and then exit; give nnodes=1 to any later engine")
        _has_used_the_job = True
        return
    sys.stdout.flush()
    sys.stderr.flush()
    without_secrets = msgspec.json.encode(settings.without_secrets()).decode()
    from tailrace.launcher.child import module_command

    command, environment = module_command("tailrace.launcher.multinode.node")
    os.execve(command[0], [*command, without_secrets], environment)


def find_task(settings: Settings, variables: Variables = os.environ) -> Task | None:
    """None for an engine on its own."""
    layout = _find_layout(settings, variables)
    if layout.count == 1:
        if settings.nnodes is None and (settings.master_addr or settings.master_port) and not _job(settings, variables):
            raise ValueError("--master-addr and --master-port need --nnodes, or a job of torchrun, srun or mpirun")
        return None
    share, rest = divmod(settings.tensor_parallel_size, layout.count)
    if rest:
        raise ValueError(
            f"--tensor-parallel-size is {settings.tensor_parallel_size}, which {layout.count} hosts or tasks cannot "
            f"share equally; give a multiple of {layout.count}, or --nnodes 1 for an engine on each"
        )
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    has_own_gpus = bool(visible) and len(str(visible).split(",")) == share  # as with srun --gpus-per-task
    return Task(
        index=layout.index,
        count=layout.count,
        master_addr=(settings.master_addr or _master_addr(layout, variables)).strip("[]"),
        master_port=_master_port(settings, variables),
        ranks=range(layout.index * share, (layout.index + 1) * share),
        first_local_rank=0 if has_own_gpus else layout.local_index * share,
        num_local_ranks=share if has_own_gpus else layout.local_count * share,
        spans_hosts=layout.local_count < layout.count,
    )


def forget_job() -> None:
    """Removes the job's variables from the environment. A child that inherited them would take itself for the task:
    torch would connect to torchrun's store, and MPI to its launcher.
    """
    for name in list(filter(_OF_A_TASK.fullmatch, os.environ)):
        del os.environ[name]


def _find_layout(settings: Settings, variables: Variables) -> _TaskLayout:
    """Flags come before variables."""
    nnodes, node_rank = settings.nnodes, settings.node_rank
    if nnodes is not None and (node_rank is not None or nnodes == 1):
        layout = _TaskLayout(node_rank or 0, nnodes)
    elif node_rank:
        raise ValueError("--node-rank needs --nnodes")
    else:
        layout = _job(settings, variables) or _TaskLayout(0, nnodes or 1)
        if nnodes not in (None, layout.count, layout.count / layout.local_count):
            raise ValueError(
                f"--nnodes is {nnodes}, but the job has {layout.count} tasks; give --node-rank to overrule it"
            )
    if layout.index >= layout.count:
        raise ValueError(f"--node-rank is {layout.index}, but {layout.count} hosts are numbered from 0")
    return layout


def _job(settings: Settings, variables: Variables) -> _TaskLayout | None:
    launchers = [_TORCHRUN] if "TORCHELASTIC_RUN_ID" in variables else []  # many other things set RANK
    for names in [*launchers, _OPEN_MPI, _MPICH]:
        index, count, local_index, local_count = (_number(variables, name) for name in names)
        if index is not None and count is not None and index < count:
            if local_index is None or not local_count:  # srun sets PMI's variables too, but not the local ones
                return _TaskLayout(index, count, *_on_slurm_host(variables))
            return _TaskLayout(index, count, local_index, local_count)
    return _srun(settings, variables)


def _srun(settings: Settings, variables: Variables) -> _TaskLayout | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS as well, although it runs alone."""
    index, count = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_STEP_NUM_TASKS")
    step = _number(variables, "SLURM_STEP_ID")
    if step is not None and step > _LAST_SLURM_STEP:
        return None
    if count is None and (step is not None or settings.master_addr):
        count = _number(variables, "SLURM_NTASKS")
    if index is None or count is None or index >= count:
        return None
    return _TaskLayout(index, count, *_on_slurm_host(variables))


def _on_slurm_host(variables: Variables) -> tuple[int, int]:
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 4(x2),3
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    host, index = _number(variables, "SLURM_NODEID") or 0, _number(variables, "SLURM_LOCALID") or 0
    return index, counts[host] if host < len(counts) else index + 1


def _master_addr(layout: _TaskLayout, variables: Variables) -> str:
    if layout.local_count == layout.count:
        return "127.0.0.1"
    if named := variables.get("MASTER_ADDR"):
        return named
    if hosts := variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST"):
        return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]  # gpu[07-09,12],big is gpu07 first
    raise ValueError("the hosts need to know where the first one is: give --master-addr, or set MASTER_ADDR")


def _master_port(settings: Settings, variables: Variables) -> int:
    port = settings.master_port
    if port is None and (port := _number(variables, "MASTER_PORT")) is not None:
        # torchrun's own store listens on MASTER_PORT. The port after it is skipped too: `bind` picks free ports of one
        # parity, and Linux gives those of the other to outgoing connections.
        port += 2 if "TORCHELASTIC_RUN_ID" in variables else 0
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"the master port is {port}; it must be one from 1 to 65535 that every host knows")
    return port or _DEFAULT_PORT


def _number(variables: Variables, name: str) -> int | None:
    text = variables.get(name, "")
    return int(text) if text.isascii() and text.isdigit() else None
