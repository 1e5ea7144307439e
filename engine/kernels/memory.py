"""Memory straight from the operating system: zeroed, page-aligned, and resident only once it is written."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

SLAB_BYTES = 64 << 20
HUGE_PAGE_BYTES = 2 << 20
CACHE_LINE_BYTES = 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    count = math.prod(shape)
    if count == 0:
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """On the host, only the pages that are written take memory, so a table can be sized for the worst case."""
    if device is None or device.type == "cpu":
        return lazy_zeros(shape, dtype)
    return torch.zeros(shape, dtype=dtype, device=device)


def release_freed_memory() -> None:
    """glibc keeps the pages of a load's passing tensors where small, lasting objects lie between them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class HugePageArena:
    """Lays weights end to end on huge pages: a step reads them all, and small pages would slow it with TLB misses."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def zeros(self, num_bytes: int) -> Tensor:
        num_bytes += -num_bytes % CACHE_LINE_BYTES
        if num_bytes > len(self._unused):
            self._unused = self._new_slab(max(num_bytes, SLAB_BYTES))
        taken, self._unused = self._unused[:num_bytes], self._unused[num_bytes:]
        return taken

    def _new_slab(self, num_bytes: int) -> Tensor:
        slab = lazy_zeros((num_bytes + HUGE_PAGE_BYTES,), torch.uint8, huge_pages=True)
        return slab[-slab.data_ptr() % HUGE_PAGE_BYTES :]
