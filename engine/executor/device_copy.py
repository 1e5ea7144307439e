"""Between the host and the device, without waiting for the device. On a CPU nothing is copied."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

_ALIGNMENT = 4  # elements, which are 16 bytes: Triton compiles a slower kernel for any other pointer


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # Torch reuses pinned memory only once the copies from it are done.
    return tensor.pin_memory().to(device, non_blocking=True)


class Staging:
    """Columns of 4-byte numbers, each given as a length and a dtype. `upload` brings `arrays` to `tensors` in one copy.

    Keep one for as long as the lengths stay: once the weights have swept through the processor's caches, a call into
    torch costs ten times what it usually does.
    """

    def __init__(self, columns: list[tuple[int, torch.dtype]], device: torch.device) -> None:
        starts = [0, *accumulate(length + -length % _ALIGNMENT for length, _ in columns)]
        host = torch.zeros(starts[-1], dtype=torch.int32)
        self._host = host.numpy()
        self._buffer = None if device.type == "cpu" else torch.empty(starts[-1], dtype=torch.int32, device=device)

        def split(whole: Tensor) -> list[Tensor]:
            return [whole[at : at + length].view(dtype) for at, (length, dtype) in zip(starts, columns, strict=False)]

        on_host = split(host)
        self.arrays = [column.numpy() for column in on_host]
        self.tensors = on_host if self._buffer is None else split(self._buffer)

    def upload(self) -> None:
        """The copy is queued from a pinned snapshot, so `arrays` may be written again at once."""
        if self._buffer is not None:
            self._buffer.copy_(upload(self._host, self._buffer.device))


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
