"""The mixture of experts of Nemotron 3 Super, whose routed experts work in a narrower space."""

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers.linear import column_parallel, row_parallel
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
        whole = latent_size, range(latent_size)
        self._narrow = column_parallel(norm.size, (loader.at("fc1_latent_proj"), *whole), bias=bias)
        self._widen = row_parallel(loader.at("fc2_latent_proj"), *whole, norm.size, bias)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        assert self._shared
        x = self.norm(residual, update)
        routed = self._experts(self.backend.linear(x, self._narrow), *self._router(x))
        shared, _ = self._shared(x)
        return self.all_reduce(self.backend.add(self.backend.linear(routed, self._widen), shared))
