"""A rank's device and cores, and what it says when NCCL cannot start."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from tailrace.engine.distributed import nccl_errors
from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor.placement import Seat, compare_seats, find_device, share_of_cores
from tailrace.engine.executor.startup import load_rank
from tests.engine.executor.rig import new_folder, start_for

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def show_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(count))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)


def test_replacements_take_the_first_ranks_device_or_say_that_it_is_gone(monkeypatch):
    with_gpu, without = start_for(), start_for()
    show_gpus(monkeypatch, 0)
    assert find_device(without) == CPU
    show_gpus(monkeypatch, 1)
    assert [find_device(start) for start in (with_gpu, with_gpu, without)] == [GPU, GPU, CPU]
    show_gpus(monkeypatch, 0)
    with pytest.raises(ValueError, match="started on a GPU, but torch sees none now"):
        find_device(with_gpu)


def test_engines_of_a_hosts_tasks_take_its_gpus_in_turn(monkeypatch):
    show_gpus(monkeypatch, 3)
    assert [find_device(replace(start_for(), local_rank=task)).index for task in range(4)] == [0, 1, 2, 0]


def meet(*devices, **fields):
    folder = new_folder()
    starts = [start_for(None, index, folder, tensor_parallel_size=len(devices)) for index in range(len(devices))]
    starts = [replace(start, **fields) for start in starts]
    rendezvous = [Rendezvous(start) for start in starts]
    with ThreadPoolExecutor(len(devices)) as pool:
        return [pool.submit(compare_seats, *each) for each in zip(starts, rendezvous, devices, strict=True)]


def test_every_rank_refuses_a_mixture_of_devices():
    for outcome in meet(GPU, CPU, replica=1):
        with pytest.raises(ValueError, match="no GPU for rank 3"):
            outcome.result()


@pytest.mark.parametrize(
    ("cpus", "incarnation", "num_warnings"), [({0}, 0, 1), ({0, 8}, 0, 1), ({0, 1, 8, 9}, 0, 0), ({0}, 1, 0)]
)
def test_a_task_that_is_bound_to_one_core_is_warned_of_once(monkeypatch, caplog, cpus, incarnation, num_warnings):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert [len(outcome.result()) for outcome in meet(CPU, CPU, incarnation=incarnation, replica=1)] == [2, 2]
    assert caplog.text.count("rank 2 and rank 3 may use only one") == caplog.text.count("--bind-to") == num_warnings


LOW, HIGH, ALL = range(8), range(8, 16), range(16)


@pytest.mark.parametrize(
    ("places", "num_local_ranks", "num_usable", "threads"),
    [
        ([("a", ALL)] * 2, 2, 16, 8),
        ([("a", LOW), ("a", HIGH)], 2, 8, 8),  # each task has cores of its own
        ([("a", LOW), ("a", HIGH)] * 2, 4, 8, 4),  # two tasks on each socket
        ([("a", LOW), ("a", HIGH)], 2, 4, 2),  # under one quota
        ([("a", ALL), ("b", ALL)], 1, 16, 16),
        ([("a", ALL), ("a", ALL)], 1, 16, 16),  # two hosts with one name
        ([("a", ALL)] * 2, 4, 16, 4),  # beside another replica
        ([("a", [0])] * 2, 2, 1, 1),
    ],
)
def test_a_hosts_cores_are_divided_once(places, num_local_ranks, num_usable, threads):
    seats = [Seat("cpu", host, frozenset(cpus), False) for host, cpus in places]
    assert share_of_cores(SimpleNamespace(index=0, num_local_ranks=num_local_ranks), seats, num_usable) == threads


CURES = {"--shm-size", "NCCL_NVLS_ENABLE=0", "--gpus-per-node", "NCCL_DEBUG"}


@pytest.mark.parametrize(
    ("said", "free_mib", "variables", "cure"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", 4096, {}, "--shm-size"),
        ("remote process exited", 60, {}, "--shm-size"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", 4096, {}, "NCCL_NVLS_ENABLE=0"),
        ("Cuda failure", 4096, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, "--gpus-per-node"),
        ("internal error", 4096, {}, "NCCL_DEBUG"),
    ],
)
def test_a_failure_of_nccl_is_one_line_with_its_cure(monkeypatch, said, free_mib, variables, cure):
    def fail(self, device):
        raise torch.distributed.DistBackendError(f"NCCL error in: NCCLUtils.cpp:93\nLast error:\n{said}")

    monkeypatch.setattr(Rendezvous, "form_group", fail)
    monkeypatch.setattr(nccl_errors.shutil, "disk_usage", lambda path: SimpleNamespace(free=free_mib * 2**20))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="NCCL could not connect") as raised:
        load_rank(start_for(), lambda done, total: None)
    message = str(raised.value)
    assert {each for each in CURES if each in message} == {cure} and said in message and "\n" not in message
