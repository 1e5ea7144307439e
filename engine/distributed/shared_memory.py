"""Collectives between CPU ranks of one host, in microseconds where a socket takes hundreds.

In a round each rank writes its own slot, signals every peer, waits for every peer's signal, and reads all slots.
Rounds alternate between two sets of slots: a peer signals round n + 1 only after reading round n, so round n + 2 may
overwrite it. The signals are POSIX semaphores, which order memory on every processor and let a waiting rank sleep.
"""

import ctypes
import mmap
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.ipc.cores import usable_cores

IS_SUPPORTED = sys.platform == "linux"
_SLOT_BYTES = 2**19
_SEMAPHORE_BYTES = 128  # a cache line or two of its own
_TRIES_BEFORE_SLEEP = 1000  # some hundred microseconds; waking from sleep would cost more than most waits last

_libc = ctypes.CDLL(None)


class _Semaphore:
    def __init__(self, memory: mmap.mmap, index: int) -> None:
        self._address = ctypes.byref(ctypes.c_char.from_buffer(memory, index * _SEMAPHORE_BYTES))

    def create(self) -> None:
        if _libc.sem_init(self._address, 1, 0):
            raise OSError("this system has no semaphores that processes can share")

    def post(self) -> None:
        _libc.sem_post(self._address)

    def wait(self, num_tries: int, seconds: float) -> None:
        for _ in range(num_tries):
            if not _libc.sem_trywait(self._address):
                return
        deadline = time.monotonic() + seconds
        while _libc.sem_timedwait(self._address, (ctypes.c_long * 2)(int(time.time()) + 1, 0)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another rank has been silent for {seconds:g} s")


class SharedMemoryGroup(RankGroup):
    """The ranks exchange tensors through slots in one mapped file, and signal each other with semaphores in it."""

    def __init__(self, path: Path, rank: int, size: int, barrier: Callable[[], object], timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._num_tries = _TRIES_BEFORE_SLEEP if size <= usable_cores() else 1  # or the awaited rank needs this core
        slots_start = size * size * _SEMAPHORE_BYTES
        with path.open("a+b") as file:
            file.truncate(slots_start + 2 * size * _SLOT_BYTES)
            memory = mmap.mmap(file.fileno(), 0)
        peers = [peer for peer in range(size) if peer != rank]
        self._outgoing = [_Semaphore(memory, peer * size + rank) for peer in peers]
        self._incoming = [_Semaphore(memory, rank * size + peer) for peer in peers]
        self._slots = list(np.frombuffer(memory, np.uint8, offset=slots_start).reshape(2, size, _SLOT_BYTES))
        self._float_slots = [slots.view(np.float32) for slots in self._slots]
        self._turn = 0
        for semaphore in self._incoming:
            semaphore.create()
        barrier()
        path.unlink(missing_ok=True)

    def all_gather(self, tensor: Tensor) -> Tensor:
        self._gather_into(gathered := tensor.new_empty((self.size, *tensor.shape)), tensor)
        return gathered

    def gather(self, tensor: Tensor) -> Tensor | None:
        self._gather_into(gathered := None if self.rank else tensor.new_empty((self.size, *tensor.shape)), tensor)
        return gathered

    def _gather_into(self, gathered: Tensor | None, tensor: Tensor) -> None:
        ours = tensor.view(-1).view(torch.uint8).numpy()
        everyones = None if gathered is None else gathered.view(self.size, -1).view(torch.uint8).numpy()
        for start in range(0, len(ours), _SLOT_BYTES):
            parts = self._exchange(ours[start : start + _SLOT_BYTES], self._slots)
            if everyones is not None:
                everyones[:, start : start + _SLOT_BYTES] = parts

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return super().all_reduce(tensor)
        ours = tensor.numpy().reshape(-1, copy=False)
        for start in range(0, len(ours), _SLOT_BYTES // 4):
            piece = ours[start : start + _SLOT_BYTES // 4]
            parts = self._exchange(piece, self._float_slots)
            np.add(parts[0], parts[1], piece)
            for rank in range(2, self.size):
                piece += parts[rank]
        return tensor

    def _exchange(self, ours: NDArray[Any], slots: list[NDArray[Any]]) -> NDArray[Any]:
        """One round: `[ranks, len(ours)]`, to be read before the next."""
        self._turn ^= 1
        parts = slots[self._turn][:, : len(ours)]
        parts[self.rank] = ours
        for semaphore in self._outgoing:
            semaphore.post()
        for semaphore in self._incoming:
            semaphore.wait(self._num_tries, self._timeout)
        return parts
