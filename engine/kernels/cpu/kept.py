"""Packed matrices in a file in memory, which outlives the process that packed them if another holds it open.

The file has a header, the arena's slabs, and an index of the matrices in the order in which they were packed. The
header is written last, so what a process left unfinished is never taken for weights. Finished weights are read-only,
so a process that goes astray cannot damage them for the next.
"""

import ctypes
import mmap
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.cpu.huge_pages import PageSupply, back_with_huge_pages, collapse
from tailrace.engine.kernels.cpu.unpacked import Layout
from tailrace.engine.kernels.memory import HUGE_PAGE_BYTES, HugePageArena

_HEADER = struct.Struct("2q32s")  # the index's offset and size, and the key
_MFD_CLOEXEC, _MAP_FIXED = 1, 0x10
_libc = ctypes.CDLL(None, use_errno=True)


class MatrixShape(msgspec.Struct, frozen=True, array_like=True):
    """All of a packed matrix but its contents."""

    layout: Layout
    outputs: int
    inputs: int
    gated: bool
    stack: int
    sizes: dict[str, int]  # in bytes, of each array that it has


class KeptArena(HugePageArena):
    """One model's weights. The same allocations in the same order give the same places in the file.

    If the file holds weights under this key, `kept` has their shapes. Otherwise it is emptied, and `shapes` is filled.
    """

    def __init__(self, file: int, key: bytes, num_threads: int) -> None:
        super().__init__()
        self.kept = _read_index(file) if holds(file, key) else None
        self.shapes: list[MatrixShape] = []
        self._file, self._key, self._file_size = file, key, HUGE_PAGE_BYTES
        self._slabs: list[Tensor] = []  # those in the file
        self._supply: PageSupply | None = None  # of the slab that is being packed into
        self._is_whole = True  # every slab is in the file
        self._threads = ThreadPoolExecutor(num_threads, "huge pages")
        self.lease = _Lease()
        if self.kept is None:
            os.ftruncate(file, 0)

    def zeros(self, num_bytes: int) -> Tensor:
        """Of kept weights, it is not zeros but what was written there."""
        taken = super().zeros(num_bytes)
        if self._supply:
            self._supply.take(len(taken))
        return taken

    def seal(self) -> None:
        """After the last matrix."""
        self._close_slab()
        self._threads.shutdown()
        for slab in self._slabs:
            collapse(slab)  # in case there were no huge pages to be had at the first try
            _libc.mprotect(ctypes.c_void_p(slab.data_ptr()), ctypes.c_size_t(len(slab)), mmap.PROT_READ)
        if self.kept is not None and self.kept != self.shapes:
            raise ValueError("the model has fewer matrices than when its weights were packed")
        if self.kept is None and self._is_whole:
            index = msgspec.msgpack.encode(self.shapes)
            with suppress(OSError):  # the next process then packs them again
                if os.pwrite(self._file, index, self._file_size) == len(index):
                    os.pwrite(self._file, _HEADER.pack(self._file_size, len(index), self._key), 0)

    def _new_slab(self, num_bytes: int) -> Tensor:
        self._close_slab()
        num_bytes += -num_bytes % HUGE_PAGE_BYTES
        if self.kept is None and self._is_whole:
            try:
                os.ftruncate(self._file, self._file_size + num_bytes)
            except OSError:  # `ulimit -f` counts files in memory too
                self._is_whole = False
        if not self._is_whole:
            return super()._new_slab(num_bytes)
        slab = _map(self._file, self._file_size, num_bytes, self.lease)
        self._file_size += num_bytes
        self._slabs.append(slab)
        self._supply = PageSupply(slab, self._threads) if self.kept is None else None
        return slab

    def _close_slab(self) -> None:
        if self._supply:
            self._supply.close()
        self._supply = None


def new_file() -> int:
    """Through libc, since Pythons that were built for old systems, which are common, have no `os.memfd_create`."""
    if (file := int(_libc.memfd_create(b"tailrace weights", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), f"cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    return file


def holds(file: int, key: bytes) -> bool:
    """Whether it has finished weights under this key, which is a SHA-256."""
    header = os.pread(file, _HEADER.size, 0)
    return len(header) == _HEADER.size and header.endswith(key)


def has_shared_huge_pages() -> bool:
    """Linux gives them on request since 6.1. Without them, kept weights would slow every step with TLB misses."""
    if sys.platform != "linux":
        return False
    try:
        with open(new_file(), "wb") as file:
            file.truncate(HUGE_PAGE_BYTES)
            return back_with_huge_pages(_map(file.fileno(), 0, HUGE_PAGE_BYTES, _Lease()))
    except OSError:  # a sandbox may forbid files in memory
        return False


class _Lease:
    """Every mapping of a file refers to it, so it ends with the last of them."""


class _Mapping(mmap.mmap):
    lease: _Lease


def _map(file: int, offset: int, num_bytes: int, lease: _Lease) -> Tensor:
    """A huge page needs an aligned address, which Python cannot ask for. So the file is mapped over a larger range."""
    room = _Mapping(-1, num_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    room.lease, whole = lease, torch.frombuffer(room, dtype=torch.uint8)
    slab = whole[-whole.data_ptr() % HUGE_PAGE_BYTES :][:num_bytes]
    place = ctypes.c_void_p(slab.data_ptr()), ctypes.c_size_t(num_bytes)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(*place, access, flags, file, ctypes.c_int64(offset)) == -1:
        raise OSError(ctypes.get_errno(), f"cannot map the packed weights: {os.strerror(ctypes.get_errno())}")
    return slab


def _read_index(file: int) -> list[MatrixShape]:
    offset, size, _ = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
    return msgspec.msgpack.decode(os.pread(file, size, offset), type=list[MatrixShape])
