"""The mixture of experts of Nemotron 3 Super, whose routed experts work in a narrower space."""

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.linear import replicated, row_parallel
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.moe import Moe, RoutedExperts, Router, SharedExpert
from tailrace.engine.layers.norm import RmsNorm


class LatentMoe(Moe):
    """Every rank holds both projections whole. The way back is linear, so it can take a rank's share of a sum."""

    def __init__(
        self,
        loader: Loader,
        norm: RmsNorm,
        router: Router,
        experts: RoutedExperts,
        shared: SharedExpert,
        latent_size: int,
        *,
        bias: bool,
    ) -> None:
        super().__init__(loader, norm, router, experts, shared)
        self._narrow = replicated(loader.at("fc1_latent_proj"), norm.size, latent_size, bias)
        self._widen = row_parallel(loader.at("fc2_latent_proj"), latent_size, range(latent_size), norm.size, bias)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert self._shared
        x = self.norm(residual, update)
        routed = self._experts(self._narrow(x), *self._router(x))
        shared, _ = self._shared(x)
        return self.all_reduce(self.backend.add(self._widen(routed), shared))
