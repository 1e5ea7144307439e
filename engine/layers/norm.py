"""RMS norm, fused with the sum into the residual stream that comes before it."""

from torch import Tensor

from tailrace.engine.layers.loader import Loader


class RmsNorm:
    """Every rank holds the whole weight."""

    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self._backend, self.size, self.eps = loader.backend, size, eps
        self.weight = loader.tensor("weight", size).to(loader.backend.device, loader.backend.dtype, copy=True)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to `x` in place, if there is one, and return the norm of `x`."""
        if update is None:
            return self._backend.rms_norm(x, self.weight, self.eps)
        return self._backend.add_rms_norm(update, x, self.weight, self.eps)
