"""A worker's note of whose user code is running, kept in a file where the worker's death cannot erase it.

The first item is for the worker's loop, and the others for its two sets of threads that prepare requests.
"""

import mmap
from pathlib import Path

NOBODY = 0  # request ids start at 1
NOTE_BYTES = 24


def _path(folder: str, worker: str) -> Path:
    return Path(folder, f"{worker}.blame")


def open_note(folder: str, worker: str) -> memoryview:
    """Write a request id, or `NOBODY`, to an item."""
    with _path(folder, worker).open("w+b") as file:
        file.truncate(NOTE_BYTES)
        return memoryview(mmap.mmap(file.fileno(), NOTE_BYTES)).cast("q")


def take_note(folder: str, worker: str) -> int | None:
    """The request that a dead worker was busy with."""
    suspect = read_note(folder, worker)
    _path(folder, worker).unlink(missing_ok=True)
    return suspect


def read_note(folder: str, worker: str) -> int | None:
    try:
        data = _path(folder, worker).read_bytes()
    except OSError:
        return None
    return next(filter(None, memoryview(data).cast("q")), None)
