"""Which task a process takes itself for."""

import os

import pytest

from tailrace.ipc.settings import Settings
from tailrace.launcher.multinode.topology import find_task, forget_job


def words(text):
    return dict(word.split("=") for word in text.split())


TORCHRUN = words(
    "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500"
)
BATCH_SCRIPT = words("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_JOB_NODELIST=gpu[07-08]")
SRUN = BATCH_SCRIPT | words(
    "SLURM_PROCID=3 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_NODEID=1 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=gpu[07-08,11],big"
)
OPEN_MPI = words(
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
MPICH = words("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")


def task(variables, **settings):
    return find_task(Settings(model="m", **{"tensor_parallel_size": 8, **settings}), variables)


@pytest.mark.parametrize(
    ("variables", "master"),
    [
        (TORCHRUN, ("first", 29502)),
        (SRUN | {"SLURM_PROCID": "1"} | TORCHRUN, ("first", 29502)),
        (SRUN, ("gpu07", 29501)),
        (SRUN | words("PMI_RANK=3 PMI_SIZE=4 MASTER_PORT=1234"), ("gpu07", 1234)),
        (OPEN_MPI | {"MASTER_ADDR": "first"}, ("first", 29501)),
        (BATCH_SCRIPT | OPEN_MPI, ("gpu07", 29501)),
        (MPICH | {"MASTER_ADDR": "first"}, ("first", 29501)),
    ],
)
@pytest.mark.parametrize("nnodes", [None, 2, 4])
def test_the_last_of_four_tasks_on_two_hosts(variables, master, nnodes):
    found = task(variables, nnodes=nnodes)
    assert (found.index, found.count, found.ranks) == (3, 4, range(6, 8))
    assert (found.first_local_rank, found.num_local_ranks) == (2, 4)
    assert (found.master_addr, found.master_port) == master


@pytest.mark.parametrize(
    "variables",
    [
        {},
        BATCH_SCRIPT,
        BATCH_SCRIPT | words("SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4"),
        SRUN | words("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"),
        SRUN | TORCHRUN | words("RANK=0 WORLD_SIZE=1"),
        words("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"),
        words("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=first MASTER_PORT=junk"),
        words("PMI_RANK=1 SLURM_PROCID=x SLURM_STEP_NUM_TASKS="),
    ],
)
def test_one_task_or_stray_variables_change_nothing(variables):
    assert task(variables) is None


def test_flags_come_before_variables():
    assert task(SRUN, nnodes=1) is None
    found = task(TORCHRUN, nnodes=2, node_rank=1, master_addr="other", master_port=7)
    assert (found.ranks, found.first_local_rank, found.master_addr, found.master_port) == (range(4, 8), 0, "other", 7)


def test_tasks_of_one_host_meet_on_loopback():
    assert task(TORCHRUN | words("LOCAL_RANK=3 LOCAL_WORLD_SIZE=4")).master_addr == "127.0.0.1"


def test_a_task_that_was_given_its_own_gpus_counts_from_the_first():
    found = task(SRUN | {"CUDA_VISIBLE_DEVICES": "2,3"})
    assert (found.first_local_rank, found.num_local_ranks) == (0, 2)


@pytest.mark.parametrize(
    ("variables", "settings", "startup_error"),
    [
        (SRUN, {"tensor_parallel_size": 1}, "--nnodes 1"),
        (SRUN, {"nnodes": 8}, "4 tasks"),
        (OPEN_MPI, {}, "--master-addr"),
        ({}, {"node_rank": 1}, "needs --nnodes"),
        ({}, {"master_addr": "first"}, "need --nnodes"),
        ({}, {"nnodes": 2, "node_rank": 2}, "numbered from 0"),
        ({}, {"nnodes": 2, "master_addr": "first", "master_port": 0}, "every host knows"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(variables, settings, startup_error):
    with pytest.raises(ValueError, match=startup_error):
        task(variables, **settings)


def test_children_do_not_take_themselves_for_tasks(monkeypatch):
    kept = words("SLURM_JOB_ID=5 CUDA_VISIBLE_DEVICES=1 NCCL_DEBUG=info")
    monkeypatch.setattr(os, "environ", SRUN | TORCHRUN | OPEN_MPI | MPICH | kept)
    forget_job()
    assert os.environ == kept | words("SLURM_NODEID=1 SLURM_JOB_NODELIST=gpu[07-08]")
