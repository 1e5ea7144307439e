"""A mixture of experts. Each rank holds the whole router, and a slice of every expert's width."""

from typing import Protocol

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.norm import RmsNorm


class Router(Protocol):
    num_experts: int

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, as `Backend.moe` takes them."""


class SoftmaxRouter:
    """Picks the `top_k` likeliest experts. With `renormalize`, their weights add up to 1."""

    def __init__(self, loader: Loader, hidden_size: int, num_experts: int, top_k: int, *, renormalize: bool) -> None:
        if top_k > num_experts:
            raise ValueError("config.json: num_experts_per_tok is above the number of experts")
        self.num_experts, self._top_k, self._renormalize = num_experts, top_k, renormalize
        self._backend = loader.backend
        self._gate = loader.backend.pack(loader.matrix((num_experts, hidden_size)))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._backend.fallback(self._choose, self._backend.linear(x, self._gate))

    def _choose(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.float()
        best, chosen = scores.topk(self._top_k)
        # Dividing by `sum` would let the batch change a row's bits: its order of adding depends on the number of rows.
        return chosen, best.softmax(-1) if self._renormalize else scores.softmax(-1).gather(1, chosen)


class Moe(Layer):
    """Gated MLPs of one `width`, whose gate, up and down projections the checkpoint calls `names`."""

    is_capturable = False  # `Backend.moe` reads on the host how many tokens each expert has

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        router: Router,
        width: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__(loader, norm)
        own, shape = loader.split(width, "MLP features")[self.group.rank], (width, norm.size)

        def read_expert(index: int) -> tuple[Tensor, Tensor, Tensor]:
            gate, up, down = (loader.at(f"{index}.{name}") for name in names)
            return gate.matrix(shape, outputs=own), up.matrix(shape, outputs=own), down.matrix(shape[::-1], inputs=own)

        self._router = router
        self._experts = self.backend.pack_experts(router.num_experts, len(own), norm.size, read_expert)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        x = self.norm(residual, update)
        return self.all_reduce(self.backend.moe(x, self._experts, *self._router(x)))
