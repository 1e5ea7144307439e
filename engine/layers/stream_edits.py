"""Steps between layers that work on an update, or on the residual stream, as a whole."""

from torch import Tensor

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.layers.layer import StreamEdit
from tailrace.engine.layers.norm import RmsNorm


class NormUpdate(StreamEdit):
    """Norms the result of the layer before it, ahead of the sum into the stream."""

    def __init__(self, norm: RmsNorm) -> None:
        self._norm = norm

    def forward(self, residual: Tensor, update: Tensor | None, inputs: Tensor) -> Tensor:
        assert update is not None
        return self._norm(update)


class ScaleStream(StreamEdit):
    """Multiplies the stream, with the result of the layer before it, by a number."""

    def __init__(self, backend: Backend, scale: float) -> None:
        self._backend, self._scale = backend, scale

    def forward(self, residual: Tensor, update: Tensor | None, inputs: Tensor) -> None:
        assert update is not None
        self._backend.add(residual, update, self._scale)
