"""Where the tensors of one matrix are in a checkpoint. Schemes call them parts: `weight`, `weight_scale` and so on."""

from torch import Tensor

from tailrace.engine.weights import FLOATS, Weights


class StoredMatrix:
    """The matrix of a module, whose parts are the module's tensors."""

    is_transposed = False

    def __init__(self, weights: Weights, module: str) -> None:
        self.weights, self.module = weights, module
        self._views: dict[str, Tensor] = {}

    def name(self, part: str) -> str:
        return f"{self.module}.{part}"

    def has(self, part: str) -> bool:
        return self.name(part) in self.weights.names

    def view(self, part: str) -> Tensor:
        """Whatever its shape. This does not count as reading it."""
        if part not in self._views:
            self._views[part] = self.weights.view(self.name(part))
        return self._views[part]

    def mark_read(self, *parts: str) -> None:
        self.weights.unread.difference_update(map(self.name, parts))

    def has_floats(self) -> bool:
        return self.has("weight") and self.view("weight").dtype in FLOATS

    def read_floats(self, shape: tuple[int, int]) -> Tensor:
        return self.weights.read(self.name("weight"), *shape)


class StoredExpert(StoredMatrix):
    """One matrix in a `stack` of `count`, whose tensors have the expert as their first dimension."""

    def __init__(self, weights: Weights, stack: str, number: int, count: int, is_transposed: bool) -> None:
        super().__init__(weights, stack)
        self._number, self._count, self.is_transposed = number, count, is_transposed

    def name(self, part: str) -> str:
        """A stack is a bare tensor, not a module, and each tool has its own way to name the tensors beside it."""
        stack = self.module
        if part == "weight":
            return stack
        names = f"{stack}_{part.removeprefix('weight_')}", f"{stack}_{part}", f"{stack.removesuffix('.weight')}.{part}"
        return next((name for name in names if name in self.weights.names), names[0])

    def view(self, part: str) -> Tensor:
        tensor = super().view(part)
        if tensor.numel() == 1:  # ModelOpt has one scale for all experts
            return tensor
        if len(tensor) != self._count:
            raise ValueError(f"tensor {self.name(part)} has {len(tensor)} experts, but config.json has {self._count}")
        return tensor[self._number]

    def read_floats(self, shape: tuple[int, int]) -> Tensor:
        if self.is_transposed:
            return self.weights.read(self.module, self._count, *shape[::-1])[self._number].T
        return self.weights.read(self.module, self._count, *shape)[self._number]
