"""Layer norm for models that norm after each layer, so that the residual stream itself is replaced by its norm."""

from torch import Tensor

from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm


class LayerNorm(RmsNorm):
    """The RMS norm of a centred row, plus a bias. A layer takes the one that follows the layer before it as its own."""

    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self._backend, self.size, self.eps = loader.backend, size, eps
        is_old = f"{loader.module}.gamma" in loader.weights.names  # BERT's first checkpoints have TensorFlow's names
        self.weight = loader.vector("gamma" if is_old else "weight", size)
        self._bias = loader.vector("beta" if is_old else "bias", size)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """Replace `x` with the norm of `x + update`, and return it."""
        return self._backend.layer_norm(x, update, self.weight, self._bias, self.eps)
