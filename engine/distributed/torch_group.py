"""Collectives through torch.distributed's default group."""

from torch import Tensor, distributed

from tailrace.engine.distributed.group import RankGroup

# Newer releases of torch warn of the old name, and older ones lack the new.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


class TorchGroup(RankGroup):
    """It keeps the sum in rank order: gloo's own all-reduce rounds by the batch's size from three ranks on."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        _all_gather(gathered.view(-1), tensor.view(-1))
        return gathered

    def gather(self, tensor: Tensor) -> Tensor | None:
        gathered = None if self.rank else tensor.new_empty((self.size, *tensor.shape))
        distributed.gather(tensor, None if gathered is None else list(gathered))
        return gathered
