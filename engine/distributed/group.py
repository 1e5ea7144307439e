"""The collectives that ranks need. Every rank calls the same ones in the same order, with tensors of one shape.

A collective raises when a peer is lost, and the rank then exits: the launcher replaces all ranks together.
"""

from abc import ABC, abstractmethod

from torch import Tensor


class RankGroup(ABC):
    """The ranks that share one model, as one of them sees it: the tensor-parallel group."""

    rank: int
    size: int

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's contiguous tensor, stacked in rank order."""

    @abstractmethod
    def gather(self, tensor: Tensor) -> Tensor | None:
        """The same, on rank 0 alone."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, taken in rank order so that no element's bits depend on the shape.

        It may be `tensor` itself, overwritten. The caller reads it before its next call, and never writes to it.
        """
        return tensor.copy_(add_in_order(self.all_gather(tensor)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor."""
        return self.all_gather(tensor)[0]


def add_in_order(parts: Tensor) -> Tensor:
    """The sum along the first dimension, in place of the first part."""
    total, *others = parts.unbind()
    for other in others:
        total += other
    return total


class SingleRank(RankGroup):
    """A group of one, whose collectives have nothing to do."""

    rank = 0
    size = 1

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor[None]

    gather = all_gather

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor
