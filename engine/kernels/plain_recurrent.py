"""The recurrent operations in plain torch, token by token and in float32. Those with a state wait for the device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.backend import PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.recurrent import L2_NORM_EPS, ConvSpec, GatedNormSpec, RecurrentKernels, ScanSpec


class PlainRecurrent(RecurrentKernels):
    def causal_conv(self, projected: Tensor, spec: ConvSpec, cache: StateCache, batch: PagedBatch) -> Tensor:
        a, *gates = projected.float().split(spec.num_channels, dim=1)
        inputs = a * gates[0] if spec.is_gated else a
        output = torch.empty_like(inputs)

        def advance(history: Tensor, token: int) -> Tensor:
            window = torch.cat([history, inputs[token]]).view_as(spec.weight)
            output[token] = (window * spec.weight).sum(0) + spec.bias
            return window[1:].flatten()

        _walk(advance, cache, slice(spec.state_offset, spec.state_offset + spec.state_size), batch)
        return (output * gates[1] if spec.is_gated else functional.silu(output)).to(projected.dtype)

    def delta_rule(
        self, qkv: Tensor, projected: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        queries, keys, values = _split_heads(qkv, spec)
        queries, keys = (x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (queries, keys))
        betas = projected.narrow(1, spec.step_column + spec.num_heads, spec.num_heads).float().sigmoid()[..., None]

        def written(state: Tensor, token: int) -> Tensor:
            return betas[token] * (values[token] - _apply(state, keys[token]))

        output = _scan(queries * spec.key_dim**-0.5, keys, written, _time_steps(projected, spec), spec, cache, batch)
        return output.flatten(1).to(qkv.dtype)

    def mamba2(
        self, qkv: Tensor, projected: Tensor, skips: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        (queries, keys, values), steps = _split_heads(qkv, spec), _time_steps(projected, spec)
        output = _scan(queries, keys, lambda _, token: steps[token, :, None] * values[token], steps, spec, cache, batch)
        return (output + skips[:, None] * values).flatten(1).to(qkv.dtype)

    def gated_norm(self, x: Tensor, projected: Tensor, spec: GatedNormSpec) -> Tensor:
        gated = x.float() * functional.silu(projected.narrow(1, spec.gate_column, x.shape[1]).float())
        if spec.weight is not None:
            measured = (gated if spec.gates_first else x.float()).unflatten(1, (-1, spec.group_size))
            factors = (measured.square().mean(-1) + spec.eps).rsqrt()
            gated *= factors.repeat_interleave(spec.group_size, dim=1) * spec.weight
        return gated.to(x.dtype)


def _walk(advance: Callable[[Tensor, int], Tensor], cache: StateCache, part: slice, batch: PagedBatch) -> None:
    """Take each sequence's `part` of a slot through its tokens. `advance(state, token)` gives the next state."""
    starts, targets = batch.query_starts.tolist(), batch.state_targets.tolist()
    for sequence, source in enumerate(batch.state_sources.tolist()):
        state = cache.states[source, part]
        for token in range(starts[sequence], starts[sequence + 1]):
            state = advance(state, token)
            if targets[token]:
                cache.states[targets[token], part] = state


def _scan(
    queries: Tensor,
    keys: Tensor,
    written: Callable[[Tensor, int], Tensor],
    steps: Tensor,
    spec: ScanSpec,
    cache: StateCache,
    batch: PagedBatch,
) -> Tensor:
    """Each token fades S, adds `written(S, token)` under its key, and reads S with its query."""
    decays = (-steps * spec.decay_rates).exp()[..., None, None]
    output = queries.new_empty(len(queries), spec.num_heads, spec.value_dim)

    def advance(state: Tensor, token: int) -> Tensor:
        state = state.view(spec.num_heads, spec.value_dim, spec.key_dim) * decays[token]
        state += written(state, token)[:, :, None] * keys[token, :, None]
        output[token] = _apply(state, queries[token])
        return state.flatten()

    _walk(advance, cache, slice(spec.state_size), batch)
    return output


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[:, None]).sum(-1)


def _split_heads(qkv: Tensor, spec: ScanSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Each `[tokens, heads, dim]`, with a key head's query and key repeated for all its heads."""
    key_width = spec.num_key_heads * spec.key_dim
    *shared, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
    repeats = spec.num_heads // spec.num_key_heads
    queries, keys = (x.view(len(x), -1, spec.key_dim).repeat_interleave(repeats, dim=1) for x in shared)
    return queries, keys, values.view(len(values), -1, spec.value_dim)


def _time_steps(projected: Tensor, spec: ScanSpec) -> Tensor:
    columns = projected.narrow(1, spec.step_column, spec.num_heads).float()
    return functional.softplus(columns + spec.step_biases).clamp(*spec.step_limits)
