"""An `Array` as numpy sees it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.ipc.generation import Array

INTEGER_DTYPES = ("int64", "uint32", "uint8")


@dataclass(frozen=True, slots=True)
class View:
    """Values of an array, as they are stored. Taking a part copies no bytes."""

    source: Array
    stored: NDArray[Any]

    def holding(self, stored: NDArray[Any]) -> "View":
        """Other values of the same array: a part of these, or these in another order."""
        return View(self.source, stored)

    def numbers(self) -> NDArray[Any]:
        is_bfloat16 = self.source.dtype == "bfloat16"
        return (self.stored.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else self.stored

    def integers(self, name: str) -> NDArray[Any]:
        if self.source.dtype not in INTEGER_DTYPES:
            raise ValueError(f"{name} must have an integer dtype, not {self.source.dtype}")
        return self.stored

    def of_shape(self, name: str, *shape: int) -> NDArray[Any]:
        """One image's share may keep a batch axis of 1."""
        if self.stored.shape not in (shape, (1, *shape)):
            raise ValueError(f"an image's {name} has shape {list(self.stored.shape)}, not {list(shape)}")
        return self.stored.reshape(shape)

    def array(self) -> Array:
        whole = np.frombuffer(self.source.data, self.stored.dtype)
        is_source = self.stored.flags.c_contiguous and self.stored.size == whole.size
        data = self.source.data if is_source and np.may_share_memory(self.stored, whole) else self.stored.tobytes()
        return Array(self.source.dtype, list(self.stored.shape), data)
