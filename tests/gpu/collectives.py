"""One rank of a check of the collectives that GPUs use: `python -m tests.gpu.collectives DEVICE RANK SIZE STORE`.

On a CPU they run over gloo. On a GPU all ranks may share one, and each sum is also replayed from a graph.
"""

import gc
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import distributed

from tailrace.engine.distributed.nccl import NcclGroup, OneShotGroup, OrderedGroup
from tailrace.engine.executor.cuda_graphs import GraphRecorder

ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo"}


def as_a_host_of_its_own(rank):
    """NCCL refuses two ranks on one GPU of one host, and takes this variable's word for which host it is."""
    return {"NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}


def check_on_ranks(device, size, folder, *more):
    with ExitStack() as stack:
        processes = []
        for rank in range(size):
            command = [sys.executable, "-m", "tests.gpu.collectives", device, rank, size, folder / "store", *more]
            variables = os.environ | ON_LOOPBACK | as_a_host_of_its_own(rank)
            process = subprocess.Popen(list(map(str, command)), env=variables, cwd=Path(__file__).parents[2])
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(200) for process in processes] == [0] * size


def check_sums(group, parts, is_in_rank_order):
    total = sum(parts[1:], parts[0])
    for rows in (1, 8, len(total)):  # the last is too large for the short paths, and no multiple of the ranks
        ours = parts[group.rank, :rows].clone()
        sums = [group.all_reduce(ours.clone())]
        if ours.is_cuda:
            replay = GraphRecorder()(lambda ours=ours: group.all_reduce(ours.clone()))
            sums += [replay().clone(), replay()]
        for found in sums:
            torch.testing.assert_close(found, total[:rows], atol=0 if is_in_rank_order else 0.1, rtol=0)


@torch.inference_mode()
def main(device_type, rank, size, store, kind="nccl"):
    device, rank, size = torch.device("cuda:0" if device_type == "cuda" else "cpu"), int(rank), int(size)
    options = {"backend": "nccl", "device_id": device} if device_type == "cuda" else {"backend": "gloo"}
    distributed.init_process_group(store=distributed.FileStore(store, size), rank=rank, world_size=size, **options)
    for dtype in (torch.bfloat16, torch.float32):
        parts = torch.randn(size, 1301, 101, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        if kind == "one-shot":
            check_sums(OneShotGroup(device), parts, False)
            continue
        check_sums(OrderedGroup(), parts, True)
        check_sums(group := NcclGroup(), parts, False)
        gathered = group.gather(parts[rank])
        assert gathered is None if rank else torch.equal(gathered, parts)
        assert torch.equal(group.broadcast(parts[rank].clone()), parts[0])
    gc.collect()  # a live graph would make the next call hang
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
