"""Where weights come from. A source keeps none of them: a tensor's memory goes back when its reader drops it."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.ipc.checkpoint import weight_files

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Weights(ABC):
    """Tensors by name."""

    names: Collection[str]  # of the stored tensors
    unread: set[str]  # those that nobody has asked for yet

    def view(self, name: str) -> Tensor:
        """A stored tensor, whatever its shape. This does not count as reading it."""
        raise ValueError(f"the checkpoint has no tensor {name}")

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """The whole tensor, which must be floats of this shape. Slice it, and copy what is to be kept."""


class Checkpoint(Weights):
    """Safetensors files. Tensors are views of a mapped file, so only the pages of a slice are ever read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with open_safetensors(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names, self.unread = self._files.keys(), set(self._files)

    def view(self, name: str) -> Tensor:
        if name not in self._files:
            return super().view(name)
        # One mapping for each tensor: a lasting one would keep every page that we touched resident.
        with open_safetensors(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.view(name)
        if tensor.dtype not in FLOATS:
            raise ValueError(f"tensor {name} is {tensor.dtype}, and no quantization config accounts for that")
        if tensor.shape != shape:
            raise ValueError(f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self.unread.discard(name)
        return tensor


class RandomWeights(Weights):
    """Made on the device, and seeded by name so that the ranks hold shards of one model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self.dtype = dtype
        self.names, self.unread = (), set()

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self._generator.device)
        if len(shape) == 1 and name.endswith("weight"):  # a norm
            return tensor.fill_(1)
        return tensor.uniform_(-0.03, 0.03, generator=self._seeded(name))

    def codes(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, fill: int | None) -> Tensor:
        """A tensor of a quantized matrix: `fill` throughout, or random codes."""
        device = self._generator.device
        if fill is not None:
            return torch.tensor(fill, device=device).to(dtype).expand(shape)
        *rows, width = shape
        noise = torch.empty(*rows, width * dtype.itemsize, dtype=torch.uint8, device=device)
        noise.random_(generator=self._seeded(name))
        if dtype.is_floating_point:
            noise &= 0b1011_1111  # an FP8 code with all bits set is NaN
        return noise.view(dtype)

    def _seeded(self, name: str) -> torch.Generator:
        return self._generator.manual_seed(zlib.crc32(name.encode()))


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError:
        raise ValueError(f"the weights file {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is corrupt or unreadable: {error}") from None
