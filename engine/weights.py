"""Where weights come from. A source keeps none of them: a tensor's memory goes back when its reader drops it."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from tailrace.engine.tensor_files import stored_tensors
from tailrace.ipc.checkpoint import weight_files

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Weights(ABC):
    """Tensors by name."""

    names: Collection[str]  # of the stored tensors
    unread: set[str]  # those that nobody has asked for yet

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a stored tensor. Unlike a view, it fetches nothing from the disk."""
        raise ValueError(f"the checkpoint has no tensor {name}")

    def view(self, name: str) -> Tensor:
        """A stored tensor, whatever its shape. This does not count as reading it."""
        raise ValueError(f"the checkpoint has no tensor {name}")

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """The whole tensor, which must be floats of this shape. Slice it, and copy what is to be kept."""


class Checkpoint(Weights):
    """Safetensors files. Tensors are views of a mapped file, so only the pages of a slice count as a rank's memory.

    Each is read ahead when it is first asked for. `first_share` and `on_read` are those of `StoredTensor.read_ahead`.
    With no `first_share` nothing is, and only the pages that are touched come from the disk.
    """

    def __init__(
        self, folder: Path, first_share: float | None = 0.0, on_read: Callable[[], object] = lambda: None
    ) -> None:
        self._tensors = {name: each for path in weight_files(folder) for name, each in stored_tensors(path).items()}
        self.names, self.unread = self._tensors.keys(), set(self._tensors)
        self._first_share, self._on_read, self._unfetched = first_share, on_read, set(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape if name in self._tensors else super().shape(name)

    def view(self, name: str) -> Tensor:
        if name not in self._tensors:
            return super().view(name)
        if name in self._unfetched and self._first_share is not None:
            self._unfetched.discard(name)
            self._tensors[name].read_ahead(self._first_share, self._on_read)
        return self._tensors[name].map()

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
