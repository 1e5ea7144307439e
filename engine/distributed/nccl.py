"""Ranks on GPUs. Their collectives are queued on the device, and can be captured in a graph."""

import torch
from torch import Tensor, distributed
from torch.nn import functional

from tailrace.engine.distributed.group import add_in_order
from tailrace.engine.distributed.torch_group import TorchGroup

_SMALL_BYTES = 2**18  # up to here a sum's time is that of its launches and waits, not of its bytes


class NcclGroup(TorchGroup):
    """NCCL's own sum, whose order of adding depends on the size from three ranks on."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        distributed.broadcast(tensor, src=0)
        return tensor


class OrderedGroup(NcclGroup):
    """Sums in rank order, so that no element's bits depend on the batch."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size == 2:  # two terms have the same sum in either order
            return super().all_reduce(tensor)
        if tensor.nbytes <= _SMALL_BYTES:
            return add_in_order(self.all_gather(tensor))
        # Each rank adds up one slice, so no more bytes travel than in NCCL's own ring.
        flat = tensor.view(-1)
        ours = functional.pad(flat, (0, -len(flat) % self.size)) if len(flat) % self.size else flat
        distributed.all_to_all_single(slices := torch.empty_like(ours), ours)
        return self.all_gather(add_in_order(slices.view(self.size, -1))).view(-1)[: len(flat)].view(tensor.shape)


class OneShotGroup(NcclGroup):
    """Small sums in one launch, in which each rank reads the others' memory. The GPUs must be peers on one host."""

    def __init__(self, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory as symmetric_memory

        super().__init__()
        assert distributed.group.WORLD is not None
        self._name = distributed.group.WORLD.group_name
        self._buffer = symmetric_memory.empty(_SMALL_BYTES, dtype=torch.uint8, device=device)
        symmetric_memory.rendezvous(self._buffer, self._name)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        # Torch's kernel has no float16, and moves 16 bytes at a time.
        if tensor.nbytes > _SMALL_BYTES or tensor.nbytes % 16 or tensor.dtype == torch.float16:
            return super().all_reduce(tensor)
        shared = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, tensor, "sum", self._name)
        return total
