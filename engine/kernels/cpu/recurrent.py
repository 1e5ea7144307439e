"""The recurrent operations on the CPU kernels: their records, and the checks of their tensors."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from tailrace.engine.kernels.backend import PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.cpu.addresses import address_of, address_or_null
from tailrace.engine.kernels.recurrent import L2_NORM_EPS, ConvSpec, GatedNormSpec, RecurrentKernels, ScanSpec


@dataclass(frozen=True)
class CpuRecurrent(RecurrentKernels):
    """It allocates and launches through its back end's methods of the same names, which put its calls on tapes."""

    native: ModuleType
    empty: Callable[[int, int], Tensor]
    run: Callable[..., Tensor]
    batch_record: Callable[[PagedBatch, StateCache], tuple[int, bytes]]

    def causal_conv(self, projected: Tensor, spec: ConvSpec, cache: StateCache, batch: PagedBatch) -> Tensor:
        width, channels = spec.weight.shape
        tokens, batch_record = self.batch_record(batch, cache)
        weights = address_of(spec.weight, (width, channels)), address_of(spec.bias, (channels,))
        record = struct.pack("2P4q", *weights, width, channels, spec.is_gated, spec.state_offset)
        states = _states_record(cache, spec.state_offset + spec.state_size)
        rows = _rows(projected, tokens, (3 if spec.is_gated else 1) * channels)
        out = self.empty(tokens, channels)
        return self.run(self.native.causal_conv, out, record, states, batch_record, *rows)

    def delta_rule(
        self, qkv: Tensor, projected: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        return self._scan(qkv, projected, None, spec, cache, batch)

    def mamba2(
        self, qkv: Tensor, projected: Tensor, skips: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        return self._scan(qkv, projected, skips, spec, cache, batch)

    def _scan(
        self, qkv: Tensor, projected: Tensor, skips: Tensor | None, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        heads = spec.num_heads
        tokens, batch_record = self.batch_record(batch, cache)
        tables = (address_or_null(each, (heads,)) for each in (spec.decay_rates, spec.step_biases, skips))
        sizes = heads, spec.num_key_heads, spec.key_dim, spec.value_dim, spec.step_column
        record = struct.pack("3P5q3d", *tables, *sizes, *spec.step_limits, L2_NORM_EPS)
        kernel, columns = (self.native.delta_rule, 2 * heads) if skips is None else (self.native.mamba2, heads)
        rows = address_of(qkv, (tokens, spec.qkv_width)), *_rows(projected, tokens, spec.step_column + columns)
        out = self.empty(tokens, heads * spec.value_dim)
        return self.run(kernel, out, record, _states_record(cache, spec.state_size), batch_record, *rows)

    def gated_norm(self, x: Tensor, projected: Tensor, spec: GatedNormSpec) -> Tensor:
        tokens, width = x.shape
        groups = width // spec.group_size
        weight = address_or_null(spec.weight, (width,))
        record = struct.pack("P4qd", weight, groups, spec.group_size, spec.gate_column, spec.gates_first, spec.eps)
        rows = address_of(x, (tokens, groups * spec.group_size)), *_rows(projected, tokens, spec.gate_column + width)
        return self.run(self.native.gated_norm, self.empty(tokens, width), record, *rows, tokens)


def _rows(projected: Tensor, tokens: int, columns_read: int) -> tuple[int, int]:
    """Their address and their width, which may be more than a kernel reads."""
    width = max(projected.shape[1], columns_read)
    return address_of(projected, (tokens, width)), width


def _states_record(cache: StateCache, size_used: int) -> bytes:
    """A `States` of csrc/states.h."""
    num_slots = cache.states.shape[0]
    slots, size = _rows(cache.states, num_slots, size_used)
    return struct.pack("P2q", slots, num_slots, size)
