"""Where a rank runs: on which device, which is the same for all ranks and their replacements, and on how many cores."""

import logging
import os
import socket
from pathlib import Path

import msgspec
import psutil
import torch

from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.ipc.control import Start
from tailrace.ipc.cores import usable_cores
from tailrace.ipc.settings import Settings

log = logging.getLogger(__name__)


class Seat(msgspec.Struct, frozen=True):
    """What a rank tells the others of its place."""

    device_type: str
    host: str
    cpus: frozenset[int]  # its affinity mask
    is_on_one_core: bool  # of a host that has more


def wants_cpu(settings: Settings) -> bool:
    return settings.device == "cpu" or (settings.device == "auto" and settings.backend == "cpu")


def find_device(start: Start) -> torch.device:
    """`auto` is settled by the engine's first ranks. A container can lose its GPUs while it runs, and replacements that
    went on with the CPU would keep a server in service that is a hundred times too slow.
    """
    settings, note = start.settings, Path(start.folder, f"device-{start.index}")
    first_type = os.readlink(note) if note.is_symlink() else None
    if first_type == "cuda" and not torch.cuda.is_available():
        raise ValueError("the engine started on a GPU, but torch sees none now; its container may have lost them")
    is_cpu = first_type == "cpu" or wants_cpu(settings) or (settings.device == "auto" and not torch.cuda.is_available())
    device = torch.device("cpu") if is_cpu else _take_gpu(start)
    if first_type is None:
        note.symlink_to(device.type)  # a link is written whole or not at all
    return device


def _take_gpu(start: Start) -> torch.device:
    if (count := torch.cuda.device_count()) < start.num_local_ranks:
        raise ValueError(f"each rank needs a GPU of its own, but torch sees {count} for {start.num_local_ranks}")
    index = start.local_rank % count  # tasks that each have an engine of their own may outnumber the GPUs
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def compare_seats(start: Start, rendezvous: Rendezvous, device: torch.device) -> list[Seat]:
    """Every rank's. It waits for them all, and refuses a mixture of devices, whose collectives would never meet."""
    cpus = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    num_cores = psutil.cpu_count(logical=False) or 1
    is_on_one_core = num_cores > 1 and len(cpus) <= (os.cpu_count() or 1) // num_cores
    own = msgspec.json.encode(Seat(device.type, socket.gethostname(), cpus, is_on_one_core)).decode()
    seats = [msgspec.json.decode(each, type=Seat) for each in rendezvous.gather("seat", own)]
    numbered = dict(enumerate(seats, start.engine_index - start.index))
    if len({seat.device_type for seat in seats}) > 1:
        rank = next(index for index, seat in numbered.items() if seat.device_type == "cpu")
        raise ValueError(f"torch sees no GPU for rank {rank} on {numbered[rank].host}, though other ranks have one")
    bound = [str(index) for index, seat in numbered.items() if seat.is_on_one_core]
    if bound and start.index == start.incarnation == 0:
        log.warning(
            "rank %s may use only one of its host's cores, as may every process that its task starts; "
            "give srun --cpus-per-task, or mpirun --bind-to none",
            " and rank ".join(bound),
        )
    return seats


def share_of_cores(start: Start, seats: list[Seat], num_usable: int | None = None) -> int:
    """A rank's threads. A job launcher that binds each task to cores of its own has divided the host's already."""
    own, num_usable = seats[start.index], num_usable or usable_cores()
    neighbours = [seat for seat in seats if seat.host == own.host]
    has_quota = num_usable < len(own.cpus)  # which is the whole container's, however its tasks are bound
    num_overlapping = sum(has_quota or not seat.cpus.isdisjoint(own.cpus) for seat in neighbours)
    # As a proportion, since other replicas' ranks have no seat here, and two hosts may have one name.
    num_sharers = max(1, start.num_local_ranks * num_overlapping // len(neighbours))
    return max(1, num_usable // num_sharers)
