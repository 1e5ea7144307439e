"""The operations that a model is written in. `plain.py` is their specification.

Activations are contiguous `[tokens, features]` tensors of `Backend.dtype` on `Backend.device`. Each row of a result
depends on that row alone, and in attention on the earlier tokens of its own sequence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.caches import BlockCache, KvCache, LatentCache, StateCache
from tailrace.engine.kernels.caches import LayerCache as LayerCache
from tailrace.engine.kernels.experts import Experts, ExpertsSpec, ReadExpert, Routing
from tailrace.engine.kernels.lora import LoraKernels
from tailrace.engine.kernels.memory import zeros
from tailrace.engine.kernels.quantized import Weight, fuse
from tailrace.engine.kernels.recurrent import RecurrentKernels
from tailrace.ipc.settings import TOKENS_PER_BLOCK as TOKENS_PER_BLOCK


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where one step's tokens stand. Every tensor is contiguous int32, on the back end's device.

    Sequence `s` owns rows `query_starts[s]:query_starts[s + 1]` (possibly none), which are the last of its
    `context_lengths[s]` tokens. A layer of group `g` caches its token `t` in block
    `block_tables[g][s, t // TOKENS_PER_BLOCK]`. Entries past the context may be anything. Those wholly behind the
    window of the sequence's first row are inside the cache, but are no longer its own, and must not count.

    A recurrent layer starts each sequence from the state in slot `state_sources[s]`, and writes the state after a
    token to that token's slot in `state_targets`. Slot 0 holds zeros: as a source it starts a new sequence, and as a
    target it means that nothing is written. Sequences may share a source. A target appears once in a step, and may be
    its own sequence's source, but never another's.
    """

    positions: Tensor  # [tokens]: the row of the rotary table
    slots: tuple[Tensor, ...]  # by group, [tokens]: block * TOKENS_PER_BLOCK + offset, where the token is cached
    query_starts: Tensor  # [sequences + 1]: from 0; any tokens past the last are padding, whose results may be NaN
    context_lengths: Tensor  # [sequences]: this step's tokens included
    block_tables: tuple[Tensor, ...]  # by group, [sequences, blocks]
    state_sources: Tensor  # [sequences]
    state_targets: Tensor  # [tokens]
    max_query_length: int
    # [tokens]: the index in its sequence of the last token that each may see, from its own to the step's last. Gemma
    # attends both ways within an image. Only a spec with `sees_ahead` reads it; None means each token's own index.
    last_visible: Tensor | None = None


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """RMS norm of each query and key head, ahead of the rotation."""

    query_weight: Tensor  # float32 [head_dim]
    key_weight: Tensor
    eps: float
    norms_values: bool = False  # each value head is normed too, with no weight


@dataclass(frozen=True, slots=True)
class SplitNorm:
    """RMS norm of a vector that is split among ranks. This rank has a run of columns, which others may also have."""

    start: int  # the first column of the run
    weight: Tensor  # float32, for each column of the run
    counted: range  # the columns whose squares this rank contributes, so that the sum over ranks has each once
    size: int  # of the whole vector
    eps: float


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class AttentionSpec:
    """One layer's attention on one rank. Build it once; its tensors are contiguous and on the back end's device."""

    kv_head_of: tuple[int, ...]  # for each local query head, its local KV head: from 0, never decreasing, no gaps
    head_dim: int
    scale: float
    # float32 [positions, rotary_dim]: rotary_dim / 2 cosines, then as many sines. Element i of a head turns with
    # element i + rotary_dim / 2, and elements from rotary_dim on stay as they are.
    rotary: Tensor | None = None
    head_norm: HeadNorm | None = None
    window: int | None = None  # a token sees this many tokens back, itself included
    is_chunked: bool = False  # instead, it sees back to the last multiple of `window`
    sees_ahead: bool = False  # it also sees on to `PagedBatch.last_visible`
    query_scales: Tensor | None = None  # float32 [positions]: a factor for the queries at each
    logit_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    sinks: Tensor | None = None  # float32 [heads]: one more score in each head's softmax, which has no value
    has_gate: bool = False  # each query head is followed by as many gates, whose sigmoids multiply its output
    writes_cache: bool = True  # if not, there are only queries, and an earlier layer has cached this step's tokens
    cache_scales: Tensor | None = None  # float32 [kv_heads, 2]: each one's keys and values are cached over these

    @property
    def num_heads(self) -> int:
        return len(self.kv_head_of)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_head_of[-1] + 1

    @property
    def input_width(self) -> int:
        """Of the `qkv` of `Backend.attention`."""
        return ((1 + self.has_gate) * self.num_heads + 2 * self.writes_cache * self.num_kv_heads) * self.head_dim


class Matrix:
    """A weight and its bias, in a layout known only to the back end that packed them. It knows its own format."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class MlaSpec:
    """One layer's multi-head latent attention on one rank. Its tensors are as in `AttentionSpec`."""

    to_latent: Matrix  # from `pack_heads`, [heads, rank, nope_dim]: the transpose of what makes a key from a latent
    from_latent: Matrix  # [heads, value_dim, rank]: what makes a value from a latent
    rotary: Tensor
    norm_weight: Tensor  # float32 [rank]
    eps: float
    scale: float
    cache_scale: float = 1.0  # latents are cached over this


Forward = Callable[[Tensor, PagedBatch, list[LayerCache]], Tensor]
Results = TypeVar("Results", bound=Tensor | tuple[Tensor, ...])


class Backend(ABC):
    """The operations on one kind of device, and the layouts of the weights and caches that they use."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations; norm weights are float32, and packed weights may be narrower
    cache_dtype: torch.dtype  # may be set to FP8 before a model is loaded
    recurrent: RecurrentKernels
    lora: LoraKernels
    is_capturable = False  # no operation makes the host wait for the device, so a pass may go in a CUDA graph
    # If set, each kernel that is called in this context is compared with its twin, and gives way to it on a fault.
    checking: Callable[[], AbstractContextManager[None]] | None = None

    @property
    def maps_weights(self) -> bool:
        """During this load it has the matrices already, as another rank packed them, and looks only at shapes."""
        return False

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Take an `[outputs, inputs]` weight. One that is quantized stays so, on every back end but the plain one."""

    def pack_fused(self, weights: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Take weights that `can_fuse`, as one with their outputs end to end."""
        return self.pack(fuse(weights), bias)

    @abstractmethod
    def pack_gated(
        self, gate: Weight, up: Weight, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
    ) -> Matrix:
        """Take the two weights of `gated_linear`, which `can_fuse`, with both biases or neither."""

    def pack_vocabulary(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Take a `[vocabulary, hidden]` weight for `embed`, `logits` or, when they are tied, both."""
        return self.pack(weight, bias)

    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Take a weight for `route` or `linear` that is never quantized: a small error in it picks other experts."""
        return self.pack(weight, bias)

    @abstractmethod
    def pack_heads(self, weights: Tensor) -> Matrix:
        """Take `[heads, outputs, inputs]` weights for an `MlaSpec`. They are never quantized."""

    @abstractmethod
    def pack_experts(self, spec: ExpertsSpec, read: ReadExpert) -> Experts:
        """Take the weights of `moe`. They are read one expert at a time, so that no second stack is ever in memory."""

    @abstractmethod
    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """The weight's rows at int32 or int64 `token_ids`, as a new tensor."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x @ weight.T + bias`."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear` by a vocabulary matrix, with a float32 result."""
        return self.linear(x, matrix).float()

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        """`activation.gated(gate(x), up(x))`, by a matrix from `pack_gated`."""

    @abstractmethod
    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        """`activation(linear(x))`."""

    @abstractmethod
    def route(self, x: Tensor, router: Matrix, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each row's experts, best first, and their weights: `[tokens, top_k]` of int32 and of float32.

        The logits are the product by a matrix from `pack_router`, and are never rounded below float32.
        """

    @abstractmethod
    def moe(
        self,
        x: Tensor,
        experts: Experts,
        chosen: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        """For each row, the sum of those of its `chosen` experts that this rank holds, each times its weight.

        They are added in float32, in an order that depends on the row alone. Last comes `shared`, a shared expert's
        `[tokens, hidden]` result, times the sigmoid of the `[tokens, 1]` `shared_gate` if there is one.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Each row over its root mean square, times `weight`, as a new tensor."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's `rms_norm`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Each row of `x + update`, less its mean, over its deviation, times `weight`, plus `bias`: in place of `x`."""

    @abstractmethod
    def sum_squares(self, x: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        """Float32 `[tokens, norms]`: the sum of the squares of each one's `counted` columns."""

    @abstractmethod
    def split_rms_norm(self, x: Tensor, sums: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        """Norm each one's columns of `x` in place, given the total of `sum_squares` over the ranks. Returns `x`."""

    @abstractmethod
    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        """`(x + other) * scale`, in place of `x`."""

    @abstractmethod
    def multiply(self, x: Tensor, other: Tensor) -> Tensor:
        """`x * other`, in place of `x`. `other` has the same shape, or a single column."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`, in place of `x`."""

    @abstractmethod
    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """`x[:, start:stop]`, as a new tensor."""

    @abstractmethod
    def new_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KvCache:
        """A cache of zeros. On a CPU, a block takes memory only once it is written."""

    def cache_bytes_per_token(self, num_kv_heads: int, head_dim: int) -> int:
        """For one layer."""
        return 2 * num_kv_heads * head_dim * self.cache_dtype.itemsize

    def new_latent_cache(self, num_blocks: int, size: int) -> BlockCache:
        return LatentCache(zeros((num_blocks, TOKENS_PER_BLOCK, size), self.cache_dtype, self.device))

    def latent_bytes_per_token(self, size: int) -> int:
        """For one layer."""
        return size * self.cache_dtype.itemsize

    def new_state_cache(self, num_slots: int, size: int) -> StateCache:
        return StateCache(zeros((num_slots, size), torch.float32, self.device))

    @abstractmethod
    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        """Norm and rotate queries and keys, cache every token's key and value, then attend causally over the cache.

        `qkv` is `[tokens, spec.input_width]`: queries, keys, values. It may be overwritten.
        The result is `[tokens, heads * head_dim]`.
        """

    @abstractmethod
    def mla(self, queries: Tensor, latents: Tensor, spec: MlaSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        """Cache every token's latent, then attend causally over a cache from `new_latent_cache`.

        `latents` is `[tokens, rank + rotary_dim]`. The first part is normed, and gives each head its value and the
        start of its key; the rest is rotated, and ends every head's key. `queries` is
        `[tokens, heads * (nope_dim + rotary_dim)]`. The result is `[tokens, heads * value_dim]`.
        """

    def taped(self, forward: Forward) -> Forward:
        """`forward`, with less overhead if the back end can record its calls once and run them again.

        A tape serves every batch with the same number of tokens and the same caches. So `forward` may only hand its
        tensors and its batch, whole, to this back end's products, norms, `attention`, experts and `fallback`. Any torch
        operation, or a look at the batch's fields, raises while recording. It may overwrite its input.
        """
        return forward

    def fallback(self, function: Callable[..., Results], *arguments: Tensor | PagedBatch) -> Results:
        """`function(*arguments)`, for work in a `taped` pass that has no kernel: a plain twin, or an all-reduce.

        It is called anew on every run, with that run's tensors and batch, and may use torch and this back end freely.
        Each of its results is `[tokens, width]`, with the same width and dtype every time.
        """
        return function(*arguments)

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """Of each row of float32 `[rows, vocabulary]` logits, which may hold -inf."""

    @abstractmethod
    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        """Draw an int64 token id from each row of float32 logits, which are left as they are.

        The other arguments are `[rows]`: `top_k` int32, the rest float32. Temperature 0 takes the first largest logit.
        Otherwise the row is divided by its temperature and cut by top-k (off at 0 or below), by top-p of what remains
        (off at 1), and by min-p (off at 0); a token that ties with a kept one is kept. The draw is the first token, by
        id, at which the running sum of the kept probabilities passes `uniform`, in [0, 1), of their total.
        """
