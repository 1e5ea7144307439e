"""One way to store a quantized matrix: which tensors it has, and what they mean."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import GROUP_MULTIPLE, QuantizedWeight
from tailrace.engine.quantization.stored import StoredMatrix
from tailrace.engine.weights import RandomWeights

SCALES = (torch.bfloat16, torch.float16, torch.float32)
WHOLE_ROW = -1  # as a group size in a config
GroupSize = Annotated[int, msgspec.Meta(ge=WHOLE_ROW)]
Bits = Literal[4, 8]
DUMMY_DEVIATION = 0.02


class Part(NamedTuple):
    """A tensor that a scheme expects. Dimensions of size 1 do not count, since tools differ in those."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    is_optional: bool = False
    dummy: int | None = 1  # what fills it in a dummy load; None means random codes


class Scheme(ABC):
    """Subclasses are dataclasses of the settings that change a matrix's tensors."""

    follows_transposed_stacks = True  # where a family's floats are `[experts, inputs, outputs]`, so are its tensors

    @property
    def codes(self) -> str:
        """The name of the part that has them."""
        return next(iter(self.parts(1, 1)))

    @abstractmethod
    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        """By name, the codes first."""

    @abstractmethod
    def decode(self, tensors: dict[str, Tensor], inputs: int) -> QuantizedWeight:
        """`tensors` are as `parts` says. A ValueError says what is wrong with their contents."""

    def find(self, stored: StoredMatrix, shape: tuple[int, int]) -> tuple[dict[str, Tensor], str | None]:
        """The matrix's tensors that fit this scheme, up to the first that does not; and what is wrong with that one."""
        tensors: dict[str, Tensor] = {}
        is_transposed = stored.is_transposed and self.follows_transposed_stacks
        for key, part in self.parts(*shape).items():
            name = stored.name(key)
            if not stored.has(key):
                if part.is_optional:
                    continue
                return tensors, f"the checkpoint has no tensor {name}"
            tensor = stored.view(key)
            if tensor.dtype not in part.dtypes:
                return tensors, f"tensor {name} is {tensor.dtype}, but the quantization config implies {part.dtypes[0]}"
            implied = part.shape[::-1] if is_transposed else part.shape
            if tensor.squeeze().shape != tuple(size for size in implied if size != 1):
                return tensors, f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(implied)}"
            tensors[key] = tensor.reshape(implied).t() if is_transposed else tensor.reshape(implied)
        return tensors, None

    def dummy(self, weights: RandomWeights, module: str, shape: tuple[int, int]) -> QuantizedWeight:
        """Random codes, with scales that make it about as large as a dummy matrix of floats."""
        tensors = {
            key: weights.codes(f"{module}.{key}", part.shape, part.dtypes[0], part.dummy)
            for key, part in self.parts(*shape).items()
            if not part.is_optional
        }
        weight = self.decode(tensors, shape[1])
        return replace(weight, scales=weight.scales * (DUMMY_DEVIATION / weight[:1].expand().std()))


def check_group_size(group_size: int) -> None:
    if group_size != WHOLE_ROW and (group_size < 1 or group_size % GROUP_MULTIPLE):
        raise ValueError(f"a group size of {group_size} is not a multiple of {GROUP_MULTIPLE}")


def grouping(group_size: int, inputs: int) -> tuple[int, int]:
    """The size of a row's groups, and their number."""
    size = inputs if group_size == WHOLE_ROW else min(group_size, inputs)
    return size, math.ceil(inputs / size)


def as_bytes(words: Tensor) -> Tensor:
    """Each int32 along the last dimension as four uint8, the lowest first."""
    return words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 scales, which are stored as such or as uint8. bfloat16 holds each one exactly."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)
