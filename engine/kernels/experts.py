"""A mixture of experts as the back ends see it: routing and experts as plain data, and their specification in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.quantized import QuantizedStack, Weight, expanded


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    """How a token's router logits become `top_k` experts and their weights. Build it once.

    1. The scores are the softmax or the sigmoid of the logits.
    2. Experts are ranked by score plus `correction_bias`. A tie goes to the lower number, here and between groups.
    3. They form `num_groups` equal runs, each worth the sum of its best two. Only the `top_groups` best runs compete.
    4. The weights are the winners' scores, without the bias; over their sum, if `renormalize`; times `scale`, and each
       times its entry of `expert_scales`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    correction_bias: Tensor | None = None  # contiguous float32 [experts], on the back end's device
    num_groups: int = 1
    top_groups: int = 1
    expert_scales: Tensor | None = None  # like `correction_bias`

    def check(self, num_experts: int) -> None:
        if self.top_k > num_experts:
            raise ValueError("config.json: num_experts_per_tok is above the number of experts")
        if self.top_groups > self.num_groups:
            raise ValueError("config.json: topk_group is above n_group")
        if self.top_groups < self.num_groups:
            group_size, spare = divmod(num_experts, self.num_groups)
            if spare or group_size < 2:
                raise ValueError(f"config.json: {num_experts} experts do not make n_group equal groups of two or more")
            if self.top_k > self.top_groups * group_size:
                raise ValueError("config.json: num_experts_per_tok is above the number of experts in topk_group groups")


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """One rank's part of a layer's experts, which are MLPs of one shape."""

    own: range  # the numbers of those that it holds
    width: int  # of its slice of each
    hidden_size: int
    activation: Activation = SILU
    is_gated: bool = True
    has_bias: bool = False
    num_elsewhere: int = 0  # the experts that only other ranks hold


class ExpertWeights(NamedTuple):
    """One expert's `[outputs, inputs]` weights. A missing bias is zero.

    A layer's are all floats, or all of one `kind`. Gate and up `can_fuse`. Between experts, only the contents of the
    tensors differ, those of `order` included. `down` has no `order`.
    """

    gate: Weight | None
    up: Weight
    down: Weight
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


ReadExpert = Callable[[int], ExpertWeights]  # by the expert's number


@dataclass(frozen=True, slots=True)
class Experts:
    """Packed experts. Each back end adds the weights, in a layout of its own."""

    spec: ExpertsSpec


@dataclass(frozen=True, slots=True)
class PlainExperts(Experts):
    # [own experts, width, hidden]; if gated [own experts, 2 * width, hidden], with the gate's rows first
    up: Tensor | QuantizedStack
    down: Tensor | QuantizedStack  # [own experts, hidden, width]
    up_bias: Tensor | None  # [own experts, rows of `up`]
    down_bias: Tensor | None


def stack_experts(spec: ExpertsSpec, read: ReadExpert, dtype: torch.dtype, device: torch.device) -> PlainExperts:
    count, rows = len(spec.own), (1 + spec.is_gated) * spec.width
    shapes = (count, rows, spec.hidden_size), (count, spec.hidden_size, spec.width)
    up, down = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
    up_bias, down_bias = (up.new_zeros(shape[:2]) if spec.has_bias else None for shape in shapes)
    for index, number in enumerate(spec.own):
        expert = read(number)
        parts = (
            (up, slice(spec.width), expert.gate),
            (up, slice(-spec.width, None), expert.up),
            (down, slice(None), expert.down),
            (up_bias, slice(spec.width), expert.gate_bias),
            (up_bias, slice(-spec.width, None), expert.up_bias),
            (down_bias, slice(None), expert.down_bias),
        )
        for stack, outputs, part in parts:
            if part is not None:
                assert stack is not None
                stack[index, outputs].copy_(expanded(part))
    return PlainExperts(spec, up, down, up_bias, down_bias)


def choose_experts(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """`Backend.route`, from float32 `[tokens, experts]` logits. It never waits for the device."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    # Without a bias or groups the logits give the same order, and have no ties that come from rounding.
    has_groups = routing.top_groups < routing.num_groups
    merits = scores if has_groups or routing.correction_bias is not None else logits
    if routing.correction_bias is not None:
        merits = merits + routing.correction_bias
    if has_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        losers = _ranking(groups.topk(2).values.sum(-1))[:, routing.top_groups :, None]
        merits = groups.scatter(1, losers.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = _ranking(merits)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return chosen.int().contiguous(), weights * routing.scale


def _ranking(merits: Tensor) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)


def mix_experts(
    x: Tensor, experts: PlainExperts, chosen: Tensor, weights: Tensor, shared: Tensor | None, shared_gate: Tensor | None
) -> Tensor:
    """`Backend.moe`, one expert after another. It reads on the host which experts were chosen."""
    spec, total = experts.spec, torch.zeros_like(x, dtype=torch.float32)
    for number in sorted(set(chosen.flatten().tolist()).intersection(spec.own)):
        index, (rows, choices) = number - spec.own.start, torch.where(chosen == number)
        up_bias, down_bias = (None if each is None else each[index] for each in (experts.up_bias, experts.down_bias))
        up, down = (expanded(stack[index]).to(x.dtype) for stack in (experts.up, experts.down))
        inner = functional.linear(x[rows], up, up_bias)
        inner = spec.activation.gated(*inner.chunk(2, dim=-1)) if spec.is_gated else spec.activation(inner)
        total.index_add_(0, rows, functional.linear(inner, down, down_bias) * weights[rows, choices, None])
    if shared is not None:
        total += shared if shared_gate is None else shared * shared_gate.float().sigmoid()
    return total.to(x.dtype)
