"""Where a safetensors file keeps each tensor, and the two ways to get at one: read ahead, and mapped."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_PIECE_BYTES = 4 * 2**20
_LENGTH_BYTES = 8  # the file starts with its header's length
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One entry of a file's header."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int  # in bytes from the start of the file
    end: int

    def map(self) -> Tensor:
        """Each tensor has a mapping of its own: a lasting one would keep every page that we touched resident."""
        if self.dtype not in _DTYPES:
            raise ValueError(f"tensor {self.name} is {self.dtype}, which is not supported")
        try:
            storage = torch.UntypedStorage.from_file(str(self.path), False, self.end)[self.start : self.end]
        except RuntimeError as error:
            raise ValueError(f"the weights file {self.path} has changed or gone while it was read: {error}") from None
        return torch.empty(0, dtype=_DTYPES[self.dtype], device="cpu").set_(storage).view(self.shape)

    def read_ahead(self, first_share: float, on_read: Callable[[], object]) -> None:
        """Brings it into the page cache by long reads in order, where its mapping would fetch it fault by fault, which
        a network file system serves many times slower. Ranks start at different shares of it, from 0 to 1, and go
        round, so those of one host each fetch a part, and find the rest in the cache.
        """
        if sys.platform != "linux":  # elsewhere `sendfile` takes only a socket
            return
        pieces = range(self.start, self.end, _PIECE_BYTES)
        first = int(first_share * len(pieces))
        # It is only a hint: if the file is at fault, `map` says so. Sending to the null device copies nothing.
        with suppress(OSError), self.path.open("rb", 0) as file, open(os.devnull, "wb", 0) as nowhere:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            for start in (*pieces[first:], *pieces[:first]):
                os.sendfile(nowhere.fileno(), file.fileno(), start, min(_PIECE_BYTES, self.end - start))
                on_read()


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The library checks the header, but would parse it anew for each mapping, and does not tell a tensor's place."""
    with open_safetensors(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(name, it["dtype"], tuple(it["shape"]), path, *(data_start + at for at in it["data_offsets"]))
        for name, it in sorted(header.items())
    }


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError:
        raise ValueError(f"the weights file {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is corrupt or unreadable: {error}") from None
