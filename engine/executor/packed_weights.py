"""The files in which a CPU rank leaves its packed weights to the ranks that replace it.

They are in memory and have no name. The fork server holds them open, so they last through a rank's death, belong to one
engine, and go with it however it ends. A rank's settings, shard and instruction set are those of the rank before it.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

from tailrace.engine.executor.weight_store import fingerprint
from tailrace.engine.kernels import Backend
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.kept import KeptArena, has_shared_huge_pages, holds, new_file
from tailrace.ipc.control import Start


class PackedWeights:
    """The files of one model. With none, or on another back end, a load packs into private memory."""

    def __init__(self, files: Sequence[int] = ()) -> None:
        self._free, self._pid = set(files), os.getpid()  # no model of this process stands on those

    @contextmanager
    def loading(self, backend: Backend, folder: str, dummy: bool) -> Iterator[None]:
        """Within the block, the back end maps the matrices kept of this folder, or keeps those that it packs."""
        if not (self._free and isinstance(backend, CpuBackend)):
            yield
            return
        key = sha256(f"{folder!a} {fingerprint(folder, dummy)} {backend.build}".encode()).digest()
        chosen, *others = sorted(self._free, key=lambda file: not holds(file, key))
        for file in others:  # what a rank left that died while it had two sets of weights
            os.ftruncate(file, 0)
        arena = KeptArena(chosen, key, backend.num_threads)
        self._free.remove(chosen)
        weakref.finalize(arena.lease, self._release, chosen).atexit = False
        with backend.packing_into(arena):
            yield
        arena.seal()

    def _release(self, file: int) -> None:
        """Once the model has been collected, as it is after a reload or for a sleep. A death does not call it."""
        if os.getpid() == self._pid:  # a fork that collects its copy must not take the weights from its parent
            os.ftruncate(file, 0)
            self._free.add(file)


class RankFiles:
    """One rank's share of `HostFiles`."""

    def __init__(self, files: Sequence[int] = ()) -> None:
        self.model, self.draft = PackedWeights(files[:2]), PackedWeights(files[2:])


class HostFiles:
    """For each rank of a host, made before any is forked: two for the model, since a reload holds the old weights
    beside the new, and one for a draft model.
    """

    def __init__(self, start: Start) -> None:
        count = 3 if has_shared_huge_pages() else 0
        self._files = [[new_file() for _ in range(count)] for _ in range(start.num_local_ranks)]

    def take(self, start: Start) -> RankFiles:
        """In a forked rank. It closes the others' files, or it would hold their memory after the fork server's end."""
        own = self._files.pop(start.local_rank % len(self._files))
        for files in self._files:
            for file in files:
                os.close(file)
        return RankFiles(own)
