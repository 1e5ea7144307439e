"""Between the host and the device, without waiting for the device. On a CPU nothing is copied."""

from array import array
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_DTYPES = {"i": torch.int32, "f": torch.float32}
_ALIGNMENT = 16  # Triton compiles a slower kernel for any other pointer


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # Torch reuses pinned memory only once the copies from it are done.
    return tensor.pin_memory().to(device, non_blocking=True)


class Staging:
    """Brings a step's columns of numbers to the device in one copy. The tensors are valid until the next call.

    They are made anew only when a shape changes: once the weights have swept through the processor's caches, a call
    into torch costs ten times what it usually does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes: list[tuple[int, ...]] = []
        self._tensors: list[Tensor] = []
        self._buffer = torch.empty(0)
        self._memory: memoryview | None = None  # of the buffer, on a CPU

    def upload(self, columns: "list[array[Any]]", shapes: list[tuple[int, ...]]) -> list[Tensor]:
        parts = [column.tobytes() + bytes(-4 * len(column) % _ALIGNMENT) for column in columns]
        if shapes != self._shapes:
            self._lay_out(columns, shapes, [len(part) for part in parts])
        if self._memory is None:
            self._buffer.copy_(upload(np.frombuffer(bytearray().join(parts), np.uint8), self._device))
        else:
            self._memory[:] = b"".join(parts)
        return self._tensors

    def _lay_out(self, columns: "list[array[Any]]", shapes: list[tuple[int, ...]], sizes: list[int]) -> None:
        self._shapes = shapes
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._memory = self._buffer.numpy().data if self._buffer.is_cpu else None
        self._tensors = [
            part.view(_DTYPES[column.typecode])[: len(column)].view(shape)
            for part, column, shape in zip(self._buffer.split_with_sizes(sizes), columns, shapes, strict=True)
        ]


def download(tensor: Tensor) -> Tensor:
    """The copy may be read once a `Fence` made after it has been passed."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)


class Fence:
    """The point that the work queued on a device has to reach."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else torch.cuda.current_stream(device).record_event()

    def is_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
