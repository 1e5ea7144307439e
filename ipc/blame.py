"""A worker's note of whose code is running, kept in a file where the worker's death cannot erase it.

The note is an array of request ids. The first three are for the worker's loop and its two sets of threads that prepare
requests. Then comes the request that is on trial, and then those whose plugins have threads at work.
"""

import mmap
from pathlib import Path

from msgspec import Struct

NOBODY = 0  # request ids start at 1
NOTE_BYTES = 4096
LOOP = 0
ON_TRIAL = 3
IN_THREADS = range(4, NOTE_BYTES // 8)


class Suspects(Struct, frozen=True):
    """What a note says."""

    running: int | None = None  # on the worker's loop, or else being prepared
    on_trial: int | None = None  # it was a suspect at an earlier death, and no other request's plugin may run
    in_threads: tuple[int, ...] = ()


def suspects_in(note: memoryview) -> Suspects:
    in_threads = tuple(filter(None, note[IN_THREADS.start :]))
    return Suspects(next(filter(None, note[:ON_TRIAL]), None), note[ON_TRIAL] or None, in_threads)


def _path(folder: str, worker: str) -> Path:
    return Path(folder, f"{worker}.blame")


def open_note(folder: str, worker: str) -> memoryview:
    """Write a request id, or `NOBODY`, to an item."""
    with _path(folder, worker).open("w+b") as file:
        # A sparse file would get its page only at a later write, which on a full disk is a SIGBUS.
        file.write(bytes(NOTE_BYTES))
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), NOTE_BYTES)).cast("q")


def take_note(folder: str, worker: str) -> Suspects | None:
    """Of a dead worker."""
    suspects = read_note(folder, worker)
    _path(folder, worker).unlink(missing_ok=True)
    return suspects


def read_note(folder: str, worker: str) -> Suspects | None:
    try:
        data = _path(folder, worker).read_bytes()
    except OSError:
        return None
    return suspects_in(memoryview(data).cast("q")) if len(data) == NOTE_BYTES else None
