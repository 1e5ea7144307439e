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
        self._files = files
        self._leases = weakref.WeakValueDictionary[int, object]()  # by file, while a model stands on it

    @contextmanager
    def loading(self, backend: Backend, folder: str, dummy: bool) -> Iterator[None]:
        """Within the block, the back end maps the matrices kept of this folder, or keeps those that it packs."""
        free = [file for file in self._files if file not in self._leases]
        if not (free and isinstance(backend, CpuBackend) and has_shared_huge_pages()):
            yield
            return
        key = sha256(f"{folder!a} {fingerprint(folder, dummy)} {backend.build}".encode()).digest()
        chosen, *others = sorted(free, key=lambda file: not holds(file, key))
        for file in others:  # what a rank left that died while it had two sets of weights
            os.ftruncate(file, 0)
        arena = KeptArena(chosen, key, backend.num_threads)
        self._leases[chosen] = arena.lease
        with backend.packing_into(arena):
            yield
        arena.seal()


class RankFiles:
    def __init__(self, files: Sequence[int] = ()) -> None:
        self.model, self.draft = PackedWeights(files[:2]), PackedWeights(files[2:])


class HostFiles:
    """For each rank of a host, made before any is forked: two for the model, since a reload holds the old weights
    beside the new, and one for a draft model.
    """

    def __init__(self, start: Start) -> None:
        self._files = [[new_file() for _ in range(3)] for _ in range(start.num_local_ranks)]

    def take(self, start: Start) -> RankFiles:
        """In a forked rank. It closes the others' files, or it would hold their memory after the fork server's end."""
        own = self._files.pop(start.local_rank % len(self._files))
        for files in self._files:
            for file in files:
                os.close(file)
        return RankFiles(own)
