"""Which of several tasks this process is, by its flags or by its job, and which ranks and devices are that task's.

The first task runs the engine, and the user's program. Every task holds an equal share of the ranks.
"""

import os
import sys
import zlib
from dataclasses import dataclass, replace

import msgspec

from tailrace.ipc.settings import Settings
from tailrace.launcher import head_start
from tailrace.launcher.multinode.job import Job, Variables, find_job, job_by_hand, read_number
from tailrace.launcher.spawn import module_command

_DEFAULT_PORT = 29501
_JOB_PORTS = range(20_000, 29_000)  # below torchrun's, Kubernetes' and those that Linux hands out
_has_used_the_job = False


@dataclass(frozen=True)
class LocalRanks:
    """Where a task's ranks stand among those on its host."""

    first: int  # which GPU its first rank takes
    count: int  # the engine's ranks that share its devices, those of other tasks included


@dataclass(frozen=True)
class Task:
    """This process's part in an engine of several hosts or tasks: where the first one is, and which ranks it holds."""

    index: int
    count: int
    job_ids: dict[str, str]
    is_by_hand: bool
    master_addr: str
    master_port: int
    ranks: range
    tasks_per_replica: int  # 1 also where a task holds several replicas
    spans_hosts: bool

    def leader_of(self, index: int) -> int:
        """The task that has rank 0 of the replica, or of each replica, in which that task has ranks."""
        return index - index % self.tasks_per_replica


def serve_if_not_first(settings: Settings) -> None:
    """On every task but the first, this process becomes that task's launcher, and never returns."""
    if (task := find_task(settings)) is None or task.index == 0:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    without_secrets = msgspec.json.encode(settings.without_secrets()).decode()
    head_start.discard()
    command, environment = module_command("tailrace.launcher.multinode.node")
    os.execve(command[0], [*command, without_secrets], environment)


def use_the_job(settings: Settings) -> None:
    """For each engine that a process starts."""
    global _has_used_the_job
    if find_task(settings):
        if _has_used_the_job and settings.node_rank is None:
            raise ValueError("a job's other tasks serve one engine and then exit; give nnodes=1 to any later engine")
        _has_used_the_job = True


def find_task(settings: Settings, variables: Variables = os.environ) -> Task | None:
    """None for an engine on its own."""
    job = _overruled_job(settings, variables)
    if job.count == 1:
        has_address = settings.master_addr or settings.master_port
        if settings.nnodes is None and has_address and not _launchers_job(settings, variables):
            raise ValueError("--master-addr and --master-port need --nnodes, or a job of torchrun, srun or mpirun")
        return None
    share = _share(settings, job.count)
    return Task(
        index=job.index,
        count=job.count,
        job_ids=job.ids,
        is_by_hand=job.is_by_hand,
        master_addr=(settings.master_addr or _master_addr(job, variables)).strip("[]"),
        master_port=_given_port(settings, variables) or _port_of(job),
        ranks=range(job.index * share, (job.index + 1) * share),
        tasks_per_replica=max(1, job.count // settings.data_parallel_size),
        spans_hosts=job.local_count < job.count,
    )


def find_local_ranks(settings: Settings, variables: Variables = os.environ) -> LocalRanks:
    """This holds for a task with an engine of its own too, or all of a host's tasks would take the first GPU."""
    job = _overruled_job(settings, variables)
    share = _share(settings, job.count)
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if visible and len(visible.split(",")) == share:  # the task has been given GPUs of its own
        return LocalRanks(0, share)
    return LocalRanks(job.local_index * share, min(job.local_count, job.count) * share)


def is_first_on_host(settings: Settings) -> bool:
    return _overruled_job(settings, os.environ).local_index == 0


def _share(settings: Settings, num_tasks: int) -> int:
    """A task holds whole replicas, or a replica takes whole tasks, so that a lost task takes few replicas with it."""
    size, num_replicas = settings.tensor_parallel_size, settings.data_parallel_size
    share, rest = divmod(settings.num_ranks, num_tasks)
    if num_replicas == 1 and rest:
        raise ValueError(
            f"--tensor-parallel-size is {size}, which {num_tasks} hosts or tasks cannot share equally; give a multiple "
            f"of {num_tasks}, --data-parallel-size {num_tasks} for a replica on each, or --nnodes 1 for an engine on "
            "each"
        )
    if num_replicas % num_tasks and num_tasks % num_replicas:
        raise ValueError(
            f"--data-parallel-size is {num_replicas}, which {num_tasks} hosts or tasks cannot share equally; give a "
            f"multiple of {num_tasks}, or a divisor of it for replicas that each span several"
        )
    if rest:
        raise ValueError(
            f"each of the {num_replicas} replicas has {num_tasks // num_replicas} hosts or tasks, which cannot share "
            f"its --tensor-parallel-size of {size} equally"
        )
    return share


def _launchers_job(settings: Settings, variables: Variables) -> Job | None:
    return find_job(variables, expects_others=bool(settings.master_addr))


def _overruled_job(settings: Settings, variables: Variables) -> Job:
    """Flags come before variables."""
    nnodes, node_rank = settings.nnodes, settings.node_rank
    job = _launchers_job(settings, variables) or job_by_hand(0, nnodes or 1, variables)
    if nnodes == 1:
        job = replace(job, index=node_rank or 0, count=1)
    elif nnodes is not None and node_rank is not None:
        job = job_by_hand(node_rank, nnodes, variables)
    elif node_rank:
        raise ValueError("--node-rank needs --nnodes")
    elif nnodes not in (None, job.count, job.count / job.local_count):
        raise ValueError(f"--nnodes is {nnodes}, but the job has {job.count} tasks; give --node-rank to overrule it")
    if job.index >= job.count:
        raise ValueError(f"--node-rank is {job.index}, but {job.count} hosts are numbered from 0")
    return job


def _master_addr(job: Job, variables: Variables) -> str:
    if job.local_count == job.count:
        return "127.0.0.1"
    if named := variables.get("MASTER_ADDR") or job.first_host:
        return named
    raise ValueError("the hosts need to know where the first one is: give --master-addr, or set MASTER_ADDR")


def _given_port(settings: Settings, variables: Variables) -> int | None:
    port = settings.master_port
    if port is None and (port := read_number(variables, "MASTER_PORT")) is not None:
        # torchrun's own store listens on MASTER_PORT. The port after it is skipped too: `bind` picks free ports of one
        # parity, and Linux gives those of the other to outgoing connections.
        port += 2 if "TORCHELASTIC_RUN_ID" in variables else 0
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"the master port is {port}; it must be one from 1 to 65535 that every host knows")
    return port


def _port_of(job: Job) -> int:
    """Each job has its own, as a rule, so that two of them can share a host."""
    digest = zlib.crc32(" ".join(job.ids.values()).encode())
    return _JOB_PORTS[digest % len(_JOB_PORTS)] if job.ids and not job.is_by_hand else _DEFAULT_PORT
