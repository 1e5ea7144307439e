"""RMS norm, fused with the sum into the residual stream that comes before it."""

from torch import Tensor

from tailrace.engine.layers.loader import Loader


class RmsNorm:
    """It multiplies by `offset` + the stored weight. Every rank holds the whole weight."""

    def __init__(self, loader: Loader, size: int, eps: float, offset: float = 0) -> None:
        self._backend, self.size, self.eps, self._offset = loader.backend, size, eps, offset
        self.weight = loader.vector("weight", size).add_(offset)  # in 16 bits, 1 + w would lose most of a small w

    def like(self, loader: Loader, size: int) -> "RmsNorm":
        """Another norm of this kind."""
        return RmsNorm(loader, size, self.eps, self._offset)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to `x` in place, if there is one, and return the norm of `x`."""
        if update is None:
            return self._backend.rms_norm(x, self.weight, self.eps)
        return self._backend.add_rms_norm(update, x, self.weight, self.eps)
