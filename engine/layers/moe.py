"""A mixture of experts. Every rank holds the whole router, and either a slice of each expert's width or, with
`--enable-expert-parallel`, some experts whole. Either way the ranks' results add up, in one all-reduce."""

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.kernels.experts import ExpertsSpec, Routing
from tailrace.engine.layers.expert_layouts import StackedLayout, cut_expert, expert_reader, pass_over
from tailrace.engine.layers.layer import Layer
from tailrace.engine.layers.linear import lora_for
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.mlp import FeedForward
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.sharding import FEWER_RANKS, split, split_inputs
from tailrace.engine.layers.uniform_experts import UniformExperts


class Router:
    """Picks each token's experts. `loader` is at the module of its matrix.

    `correction_bias` and `expert_scales` are the checkpoint's tensors for the fields of `Routing` with those names.
    """

    def __init__(
        self,
        loader: Loader,
        hidden_size: int,
        num_experts: int,
        routing: Routing,
        *,
        bias: bool = False,
        correction_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> None:
        routing.check(num_experts)
        self._backend, self.sparsity = loader.backend, num_experts / routing.top_k
        weight = loader.floats((num_experts, hidden_size))
        self._gate = self._backend.pack_router(weight, loader.tensor("bias", num_experts) if bias else None)
        correction_bias, expert_scales = (
            None if each is None else each.to(self._backend.device, torch.float32, copy=True)
            for each in (correction_bias, expert_scales)
        )
        self._routing = replace(routing, correction_bias=correction_bias, expert_scales=expert_scales)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._backend.route(x, self._gate, self._routing)


class RoutedExperts:
    """MLPs of one shape, which the checkpoint keeps under `loader`: one by one, or stacked as `layout` says."""

    def __init__(
        self,
        loader: Loader,
        num_experts: int,
        hidden_size: int,
        width: int,
        *,
        activation: Activation = SILU,
        gated: bool = True,
        bias: bool = False,
        layout: StackedLayout | None = None,
    ) -> None:
        self._backend, group = loader.backend, loader.group
        whole = ExpertsSpec(range(num_experts), width, hidden_size, activation, gated, bias)
        read = expert_reader(loader, whole, layout or StackedLayout())
        if loader.is_expert_parallel:
            own, columns = split(num_experts, group.size, "experts")[group.rank], range(width)
            pass_over(loader, set(range(num_experts)).difference(own))
        else:
            remedy = f"pass --enable-expert-parallel, or {FEWER_RANKS}"
            own, columns = (
                whole.own,
                split_inputs(read(0).down, group.size, "features of an expert", remedy)[group.rank],
            )
        spec = replace(whole, own=own, width=len(columns), num_elsewhere=num_experts - len(own))
        shares = UniformExperts(loader, lambda number: cut_expert(read(number), columns, loader.module), own.start)
        self._experts = self._backend.pack_experts(spec, shares)
        if self._backend.maps_weights:  # the rank that packed them has read them, and refused any tensor beside them
            loader.skip()

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        """This rank's share of `Backend.moe`."""
        return self._backend.moe(x, self._experts, chosen, weights, shared, shared_gate)


class SharedExpert:
    """An MLP that every token goes through. The sigmoid of `output_gate`, of one output, scales its result."""

    def __init__(
        self,
        loader: Loader,
        hidden_size: int,
        width: int,
        *,
        activation: Activation = SILU,
        gated: bool = True,
        bias: bool = False,
        output_gate: Loader | None = None,
    ) -> None:
        self._backend = backend = loader.backend
        self._feed_forward = FeedForward(loader, hidden_size, width, activation, gated=gated, bias=bias)
        self._gate = backend.pack_router(output_gate.floats((1, hidden_size))) if output_gate else None
        self._gate_lora = lora_for(hidden_size, range(hidden_size), (output_gate, 1, range(1))) if output_gate else None

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """This rank's share of the result, and the logit of its gate."""
        if self._gate is None:
            return self._feed_forward(x), None
        logit = self._backend.linear(x, self._gate)
        return self._feed_forward(x), self._gate_lora.add(logit, x) if self._gate_lora else logit


class Moe(Layer):
    """The weighted sum of each token's routed experts, plus the shared one."""

    def __init__(
        self, loader: Loader, norm: RmsNorm, router: Router, experts: RoutedExperts, shared: SharedExpert | None = None
    ) -> None:
        super().__init__(loader, norm)
        self._router, self._experts, self._shared = router, experts, shared
        self.sparsity = router.sparsity

    def forward(self, residual: Tensor, update: Tensor | None, batch: PagedBatch, cache: LayerCache | None) -> Tensor:
        x = self.norm(residual, update)
        shared, shared_gate = self._shared(x) if self._shared else (None, None)
        return self.all_reduce(self._experts(x, *self._router(x), shared, shared_gate))
