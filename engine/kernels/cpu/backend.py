"""The CPU back end: float32 activations, weights of 16, 8 or 4 bits, a cache of 16 or 8.

A row's bits depend on that row alone: not on the batch, on how a prompt is chunked, or on the number of threads.
"""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, float32, int32

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import (
    AttentionSpec,
    Backend,
    Forward,
    LayerCache,
    Matrix,
    MlaSpec,
    PagedBatch,
    Results,
    SplitNorm,
)
from tailrace.engine.kernels.caches import BlockCache, KvCache
from tailrace.engine.kernels.cpu.addresses import address_of, address_or_null
from tailrace.engine.kernels.cpu.attention import spec_record, split_norm_records
from tailrace.engine.kernels.cpu.cache import CpuCache, padded_head_dim
from tailrace.engine.kernels.cpu.experts import activation_record, choices_record, routing_record
from tailrace.engine.kernels.cpu.kept import KeptArena
from tailrace.engine.kernels.cpu.latents import CpuLatentCache
from tailrace.engine.kernels.cpu.levels import load_level
from tailrace.engine.kernels.cpu.lora import CpuLora
from tailrace.engine.kernels.cpu.matrices import CpuMatrix, Half, Packer
from tailrace.engine.kernels.cpu.recurrent import CpuRecurrent
from tailrace.engine.kernels.cpu.tape import MAX_TAPED_TOKENS, Buffers, Tape, TapeError
from tailrace.engine.kernels.experts import Experts, ExpertsSpec, ExpertWeights, ReadExpert, Routing
from tailrace.engine.kernels.quantized import Weight


@dataclass(frozen=True, slots=True)
class CpuExperts(Experts):
    up: CpuMatrix  # each a stack, of one format
    down: CpuMatrix


class CpuBackend(Backend):
    """The C++ kernels of one instruction level. A tensor is packed in `default_format` unless it asks for another."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = float32
    cache_dtype = torch.bfloat16

    def __init__(self, level: str, num_threads: int, default_format: str = "bfloat16") -> None:
        self.level, self.num_threads, self._default_format = level, num_threads, default_format
        self._native = native = load_level(level)
        self._built_at = os.stat(str(native.__file__)).st_mtime_ns
        self._pool = native.new_pool(num_threads)
        self._packer = Packer(native, self._pool)
        self._spec_records = WeakKeyDictionary[AttentionSpec, tuple[bytes, Tensor]]()  # it outlives its models
        self._last_batch: tuple[PagedBatch, list[bytes]] | None = None
        self._buffers = Buffers()
        self._tape: Tape | None = None  # the one that is being made
        self.recurrent = CpuRecurrent(native, self._empty, self._run, self._batch_record)
        self.lora = CpuLora(native, self._empty, self._run)

    def _recording(self) -> Tape | None:
        return self._tape if self._tape and self._tape.is_recording else None

    def _empty(self, tokens: int, width: int, dtype: torch.dtype = float32) -> Tensor:
        tape = self._recording()
        return tape.lend(tokens, width, dtype) if tape else torch.empty(tokens, width, dtype=dtype)

    def _run(self, kernel: Callable[..., None], out: Tensor, *arguments: object) -> Tensor:
        kernel(self._pool, *arguments, address := out.data_ptr())
        if tape := self._recording():
            tape.calls.append(partial(kernel, self._pool, *arguments, address))
        return out

    @property
    def build(self) -> str:
        """Tells these kernels from any that may pack in another way, as those of a later installation may."""
        return f"{self.level} {self._default_format} {self._built_at}"

    def packing_into(self, arena: KeptArena) -> AbstractContextManager[None]:
        return self._packer.into(arena)

    @property
    def maps_weights(self) -> bool:
        return self._packer.maps_weights

    def pack(self, weight: Weight, bias: Tensor | None = None, format: str | None = None) -> Matrix:
        return self._packer.pack([(weight, bias)], format or self._default_format)

    def pack_fused(self, weights: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        if self.maps_weights:
            return self._packer.map_next(sum(map(len, weights)), weights[0].shape[1])
        return super().pack_fused(weights, bias)

    def pack_gated(
        self, gate: Weight, up: Weight, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
    ) -> Matrix:
        return self._packer.pack([(gate, gate_bias), (up, up_bias)], self._default_format)

    def pack_vocabulary(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        # Its errors go straight into the logits, so it gets the most exact of the quantized formats.
        return self.pack(weight, bias, format="bfloat16" if self._default_format == "bfloat16" else "int8")

    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.pack(weight, bias, format="bfloat16")

    def pack_heads(self, weights: Tensor) -> Matrix:
        if self.maps_weights:
            return self._packer.map_next(*weights.shape[1:])
        stack = self._packer.pack([(weights[0], None)], "bfloat16", stack=len(weights))
        for member in range(1, len(weights)):
            self._packer.pack_member(stack, member, [(weights[member], None)], "bfloat16")
        return stack

    def pack_experts(self, spec: ExpertsSpec, read: ReadExpert) -> Experts:
        def halves(expert: ExpertWeights) -> list[list[Half]]:
            gate = [] if expert.gate is None else [(expert.gate, expert.gate_bias)]
            return [[*gate, (expert.up, expert.up_bias)], [(expert.down, expert.down_bias)]]

        packer, format = self._packer, self._default_format
        if self.maps_weights:
            up = packer.map_next(spec.width, spec.hidden_size)
            return CpuExperts(spec, up, packer.map_next(spec.hidden_size, spec.width))
        up, down = (packer.pack(each, format, len(spec.own), spec.has_bias) for each in halves(read(spec.own[0])))
        for member in range(1, len(spec.own)):
            for stack, each in zip((up, down), halves(read(spec.own[member])), strict=True):
                packer.pack_member(stack, member, each, format)
        assert up.layout.format == down.layout.format and (up.outputs, up.inputs) == (down.inputs, down.outputs)
        return CpuExperts(spec, up, down)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, CpuMatrix) and not matrix.gated and "order" not in matrix.memory
        tokens = token_ids.shape[0]
        dtype = int32 if token_ids.dtype is int32 else torch.int64
        out = torch.empty(tokens, matrix.inputs, dtype=float32)
        source = address_of(token_ids, (tokens,), dtype)
        return self._run(matrix.embed, out, matrix.record, source, dtype.itemsize, tokens)

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        assert isinstance(matrix, CpuMatrix)
        rows = x.shape[0]
        arguments = matrix.record, activation_record(activation), address_of(x, (rows, matrix.inputs)), rows
        return self._run(matrix.linear, self._empty(rows, matrix.outputs), *arguments)

    activated_linear = logits = linear

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return self.linear(x, matrix, activation)  # a matrix knows whether it is gated

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> tuple[Tensor, Tensor]:
        assert isinstance(router, CpuMatrix) and router.layout.format == "bfloat16"
        routing.check(router.outputs)
        rows = x.shape[0]
        tables = (address_or_null(each, (router.outputs,)) for each in (routing.correction_bias, routing.expert_scales))
        chosen, weights = self._empty(rows, routing.top_k, int32), self._empty(rows, routing.top_k)
        arguments = routing_record(routing, *tables), address_of(x, (rows, router.inputs)), rows, chosen.data_ptr()
        return chosen, self._run(self._native.route, weights, router.record, *arguments)

    def moe(
        self,
        x: Tensor,
        experts: Experts,
        chosen: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(experts, CpuExperts)
        spec, (tokens, top_k) = experts.spec, chosen.shape
        shape = tokens, spec.hidden_size
        tables = address_of(chosen, chosen.shape, int32), address_of(weights, chosen.shape)
        records = activation_record(spec.activation), choices_record(*tables, tokens, top_k, spec.own.start)
        rows = address_of(x, shape), address_or_null(shared, shape), address_or_null(shared_gate, (tokens, 1))
        stacks = experts.up.record, experts.down.record
        return self._run(experts.up.moe, self._empty(*shape), *stacks, *records, *rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, 0, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(residual, address_of(x, residual.shape), weight, eps)

    def _norm(self, x: Tensor, update: int, weight: Tensor, eps: float) -> Tensor:
        rows, length = shape = x.shape
        arguments = address_of(x, shape), update, address_of(weight, (length,)), rows, length, eps
        return self._run(self._native.rms_norm, self._empty(rows, length), *arguments)

    def layer_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        vectors = address_of(weight, x.shape[1:]), address_of(bias, x.shape[1:])
        return self._run_in_place(self._native.layer_norm, x, address_or_null(update, x.shape), *vectors, eps)

    def sum_squares(self, x: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        rows, length = shape = x.shape
        arguments = split_norm_records(norms, length), len(norms), address_of(x, shape), rows, length
        return self._run(self._native.sum_squares, self._empty(rows, len(norms)), *arguments)

    def split_rms_norm(self, x: Tensor, sums: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        rows, length = x.shape
        arguments = split_norm_records(norms, length), len(norms), address_of(sums, (rows, len(norms)))
        return self._run_in_place(self._native.split_rms_norm, x, *arguments)

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        return self._run_in_place(self._native.add, x, address_of(other, x.shape), scale)

    def multiply(self, x: Tensor, other: Tensor) -> Tensor:
        width = 1 if other.shape[-1] == 1 else x.shape[1]
        return self._run_in_place(self._native.multiply, x, address_of(other, (len(x), width)), width)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._run_in_place(self._native.soft_cap, x, cap)

    def _run_in_place(self, kernel: Callable[..., None], x: Tensor, *arguments: object) -> Tensor:
        rows, length = x.shape
        address_of(x, (rows, length))
        return self._run(kernel, x, *arguments, rows, length)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        rows, length = shape = x.shape
        if not 0 <= start <= stop <= length:
            raise ValueError(f"there are no columns {start} to {stop} among {length}")
        arguments = address_of(x, shape), rows, length, start, stop - start
        return self._run(self._native.copy_columns, self._empty(rows, stop - start), *arguments)

    def new_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KvCache:
        return CpuCache.of_zeros(num_blocks, num_kv_heads, head_dim, self.cache_dtype)

    def cache_bytes_per_token(self, num_kv_heads: int, head_dim: int) -> int:
        return super().cache_bytes_per_token(num_kv_heads, padded_head_dim(head_dim))

    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, CpuCache)
        assert (cache.num_kv_heads, cache.head_dim) == (spec.num_kv_heads, spec.head_dim)
        tape = self._recording()
        if spec not in self._spec_records:
            with tape.paused() if tape else nullcontext():
                self._spec_records[spec] = spec_record(spec)
        tokens, batch_record = self._batch_record(batch, cache)
        width, source = spec.num_heads * spec.head_dim, address_of(qkv, (tokens, spec.input_width))
        records = self._spec_records[spec][0], cache.record, batch_record
        return self._run(self._native.attention, self._empty(tokens, width), *records, source)

    def new_latent_cache(self, num_blocks: int, size: int) -> BlockCache:
        return CpuLatentCache(num_blocks, size, self.cache_dtype)

    def latent_bytes_per_token(self, size: int) -> int:
        return super().latent_bytes_per_token(padded_head_dim(size))

    def mla(self, queries: Tensor, latents: Tensor, spec: MlaSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        into, out_of, (positions, rotary_dim) = spec.to_latent, spec.from_latent, spec.rotary.shape
        assert isinstance(cache, CpuLatentCache) and isinstance(into, CpuMatrix) and isinstance(out_of, CpuMatrix)
        heads, rank = into.stack, into.outputs
        assert (heads, rank, rank + rotary_dim) == (out_of.stack, out_of.inputs, cache.size)
        tokens, batch_record = self._batch_record(batch, cache)
        tables = address_of(spec.rotary, (positions, rotary_dim)), address_of(spec.norm_weight, (rank,))
        numbers = spec.eps, spec.scale, spec.cache_scale
        spec_record = struct.pack("2P2q3d", *tables, positions, rotary_dim, *numbers)  # see csrc/mla.h
        rows = (
            address_of(queries, (tokens, heads * (into.inputs + rotary_dim))),
            address_of(latents, (tokens, cache.size)),
        )
        records = spec_record, into.record, out_of.record, cache.record, batch_record
        return self._run(self._native.mla, self._empty(tokens, heads * out_of.outputs), *records, *rows)

    def _batch_record(self, batch: PagedBatch, cache: LayerCache) -> tuple[int, bytes]:
        """The number of tokens, and the batch as this layer's kernels read it. On a tape, it follows each run."""
        if tape := self._recording():
            if isinstance(batch, PagedBatch):
                raise TapeError("a taped pass gave a kernel a batch other than its own")
            return tape.num_tokens, cast(bytes, tape.batch_records[cache.group])
        last = self._last_batch
        if last is None or last[0] is not batch:  # every layer gets the same one
            last = self._last_batch = batch, _batch_records(batch)
        return batch.positions.shape[0], last[1][cache.group]

    def taped(self, forward: Forward) -> Forward:
        tapes: dict[tuple[int, ...], Tape] = {}

        def run_or_record(hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
            tokens = batch.positions.shape[0]
            if tokens > MAX_TAPED_TOKENS:
                return forward(hidden, batch, caches)
            if hidden.shape[0] != tokens:
                raise ValueError(f"expected a row for each of the batch's {tokens} tokens, not {hidden.shape[0]}")
            if (tape := tapes.get(hidden.shape)) and tape.caches == caches:
                return tape.run(hidden, batch, _batch_records(batch))
            self._tape = tape = Tape(self._buffers, tokens, caches)
            try:
                result = tape.record(forward, hidden, batch, _batch_records(batch))
            finally:
                self._tape = None
            tapes[hidden.shape] = tape
            return result

        return run_or_record

    def fallback(self, function: Callable[..., Results], *arguments: Tensor | PagedBatch) -> Results:
        if tape := self._recording():
            return cast(Results, tape.record_fallback(function, arguments))
        return function(*arguments)

    def log_softmax(self, logits: Tensor) -> Tensor:
        logits = logits.contiguous()
        rows, length = shape = logits.shape
        return self._run(self._native.log_softmax, torch.empty_like(logits), address_of(logits, shape), rows, length)

    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        logits = logits.contiguous()
        rows, length = shape = logits.shape
        columns = [column.contiguous() for column in (temperature, top_k, top_p, min_p, uniform)]
        settings = map(address_of, columns, [(rows,)] * 5, (float32, int32, float32, float32, float32))
        out = torch.empty(rows, dtype=torch.int64)
        return self._run(self._native.sample, out, address_of(logits, shape), rows, length, *settings)


def _batch_records(batch: PagedBatch) -> list[bytes]:
    """For each group, a `Batch` of csrc/attention.h."""
    tokens, sequences = batch.positions.shape[0], batch.context_lengths.shape[0]
    positions = address_of(batch.positions, (tokens,), int32)
    rows = (
        address_of(batch.query_starts, (sequences + 1,), int32),
        address_of(batch.context_lengths, (sequences,), int32),
    )
    states = address_of(batch.state_sources, (sequences,), int32), address_of(batch.state_targets, (tokens,), int32)
    last_visible = 0 if batch.last_visible is None else address_of(batch.last_visible, (tokens,), int32)
    records = []
    for slots, tables in zip(batch.slots, batch.block_tables, strict=True):
        width = tables.shape[1]
        addresses = positions, address_of(slots, (tokens,), int32), *rows, address_of(tables, (sequences, width), int32)
        records.append(struct.pack("5P3q3P", *addresses, tokens, sequences, width, *states, last_visible))
    return records
