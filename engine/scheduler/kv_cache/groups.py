"""Which of a sequence's blocks a group of layers needs: all of them, or those inside its window."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from tailrace.ipc.settings import TOKENS_PER_BLOCK


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a block table. Lengths are in blocks."""

    window: int | None  # in tokens

    def first_needed(self, length: int) -> int:
        """The oldest block that the token after `length` full blocks sees."""
        if self.window is None:
            return 0
        return max(0, length * TOKENS_PER_BLOCK + 1 - self.window) // TOKENS_PER_BLOCK

    def longest_hit(self, hashes: list[bytes], limit: int, published: Mapping[bytes, int]) -> int:
        """The greatest length, up to `limit`, from which this group could go on."""
        if self.window is None:
            return len(list(takewhile(published.__contains__, hashes[:limit])))
        length = index = limit
        while index > self.first_needed(length):
            index -= 1
            if hashes[index] not in published:
                length = index
        return length


@dataclass(slots=True)
class Table:
    """One allocation's blocks in one group."""

    blocks: list[int]  # in the order of the tokens
    start: int  # the entries before this one are not held: they were freed behind the window, or never filled
    num_announced: int = 0  # leading entries that the ranks have been told of
