"""Huge pages for a file in memory, where most systems ignore MADV_HUGEPAGE. Linux 6.1 gives them by MADV_COLLAPSE."""

import ctypes
import errno
import mmap
from collections import deque
from concurrent.futures import Executor, Future

from torch import Tensor

from tailrace.engine.kernels.memory import HUGE_PAGE_BYTES

_MADV_REMOVE, _MADV_POPULATE_READ, _MADV_COLLAPSE = 9, 22, 25
_PIECE_BYTES, _AHEAD_BYTES = 2 * HUGE_PAGE_BYTES, 8 * HUGE_PAGE_BYTES
_libc = ctypes.CDLL(None, use_errno=True)


class PageSupply:
    """Threads back a slab a little ahead of its writer. So it seldom waits for pages to be cleared, and they are spread
    over the NUMA nodes, as they would be if the kernels' threads were the first to touch them.
    """

    def __init__(self, slab: Tensor, threads: Executor) -> None:
        self._slab, self._threads = slab, threads
        self._num_asked = self._num_used = 0  # in bytes
        self._pending = deque[tuple[int, Future[bool]]]()  # with the start of each piece

    def take(self, num_bytes: int) -> None:
        """Returns once so many more bytes are backed."""
        self._num_used += num_bytes
        while self._num_asked < min(self._num_used + _AHEAD_BYTES, len(self._slab)):
            piece = self._slab[self._num_asked :][:_PIECE_BYTES]
            self._pending.append((self._num_asked, self._threads.submit(back_with_huge_pages, piece)))
            self._num_asked += _PIECE_BYTES
        while self._pending and self._pending[0][0] < self._num_used:
            self._pending.popleft()[1].result()

    def close(self) -> None:
        """Frees the pages that were backed and not taken."""
        for _, piece in self._pending:
            if not piece.cancel():
                piece.result()
        rest = self._slab[self._num_used + -self._num_used % HUGE_PAGE_BYTES :]
        _advise(rest.data_ptr(), len(rest), _MADV_REMOVE)


def back_with_huge_pages(memory: Tensor) -> bool:
    """False if the system never does. Where it has none free, small pages serve, as they do for private memory."""
    start = memory.data_ptr()
    for address in range(start, start + len(memory), HUGE_PAGE_BYTES):  # only a range with a page in it is collapsed
        _advise(address, mmap.PAGESIZE, _MADV_POPULATE_READ)
    return collapse(memory) or ctypes.get_errno() != errno.EINVAL


def collapse(memory: Tensor) -> bool:
    return _advise(memory.data_ptr(), len(memory), _MADV_COLLAPSE)


def _advise(address: int, num_bytes: int, advice: int) -> bool:
    return not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(num_bytes), advice)
