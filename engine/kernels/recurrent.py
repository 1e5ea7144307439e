"""The operations of recurrent layers, offered as `Backend.recurrent`. `plain_recurrent.py` is their specification.

`projected` is a layer's input after its first product, `[tokens, any width]`. Each operation reads its own columns of
it, so that nothing has to be sliced or copied in between. A sequence starts from the slot `batch.state_sources` names,
and the state after a token is saved in that token's slot of `batch.state_targets`, unless that is 0. How a state lies
in its part of the slot is the back end's business.

The specs are built once for each layer. Their tensors are contiguous float32, on the back end's device.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from tailrace.engine.kernels.caches import StateCache

if TYPE_CHECKING:
    from tailrace.engine.kernels.backend import PagedBatch

L2_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True, eq=False)
class ConvSpec:
    """A causal convolution of each channel by itself. Its state is the last `width - 1` inputs."""

    weight: Tensor  # [width, channels], for the oldest input first
    bias: Tensor  # [channels]
    is_gated: bool = False
    state_offset: int = 0  # where its part of a slot starts

    @property
    def num_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def state_size(self) -> int:
        return (self.weight.shape[0] - 1) * self.num_channels


@dataclass(frozen=True, slots=True, eq=False)
class ScanSpec:
    """Heads that each keep a `value_dim` by `key_dim` matrix S, at the start of a slot.

    Consecutive heads share a query and a key, equally many to each. For every token, a head turns its column of
    `projected` into a time step, `clamp(softplus(column + step_bias), *step_limits)`, and S fades by the factor
    `exp(-step * decay_rate)`.
    """

    num_key_heads: int
    key_dim: int
    value_dim: int
    decay_rates: Tensor  # [heads]
    step_biases: Tensor  # [heads]
    step_column: int  # the first head's
    step_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def num_heads(self) -> int:
        return self.decay_rates.shape[0]

    @property
    def qkv_width(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.num_heads * self.value_dim * self.key_dim


@dataclass(frozen=True, slots=True, eq=False)
class GatedNormSpec:
    """RMS norm of each `group_size` features, and a product with the SiLU of as many columns of `projected`."""

    weight: Tensor | None  # [features]; None leaves the norm out, for a group that several ranks share
    group_size: int
    eps: float
    gate_column: int  # the first feature's
    gates_first: bool  # whether the gate comes before the norm


class RecurrentKernels(ABC):
    """A token's result and state must not depend on how its sequence is cut into steps. All may go on a tape."""

    @abstractmethod
    def causal_conv(self, projected: Tensor, spec: ConvSpec, cache: StateCache, batch: "PagedBatch") -> Tensor:
        """`silu(conv(a))`, or `conv(a * b) * c` if gated, where `projected` starts with a, b and c."""

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, projected: Tensor, spec: ScanSpec, cache: StateCache, batch: "PagedBatch"
    ) -> Tensor:
        """The gated delta rule: once S has faded, `S += beta * (v - S k) kᵀ`, and the result is `S q / √key_dim`.

        `qkv` holds the queries, the keys and the values, and q and k are first scaled to a length of 1. `beta` is the
        sigmoid of the head's column among those that follow the time steps. The result is shaped like the values.
        """

    @abstractmethod
    def mamba2(
        self, qkv: Tensor, projected: Tensor, skips: Tensor, spec: ScanSpec, cache: StateCache, batch: "PagedBatch"
    ) -> Tensor:
        """Mamba-2: once S has faded, `S += step * v kᵀ`, and the result is `S q + skip * v`, with a skip for each head.

        Its paper calls q, k, v and the skips C, B, x and D, and the key heads groups.
        """

    @abstractmethod
    def gated_norm(self, x: Tensor, projected: Tensor, spec: GatedNormSpec) -> Tensor:
        """`norm(x * silu(gates))` or `norm(x) * silu(gates)`, as a new tensor."""
