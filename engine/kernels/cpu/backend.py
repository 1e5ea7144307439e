"""The CPU back end: float32 activations, bfloat16 or int8 weights, a bfloat16 cache.

A row's bits depend on that row alone: not on the batch, on how a prompt is chunked, or on the number of threads.
The kernels take bare addresses, so every tensor's dtype, shape and strides are checked here first.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, float32, int32

from tailrace.engine.kernels.backend import AttentionSpec, Backend, Forward, LayerCache, Matrix, PagedBatch
from tailrace.engine.kernels.cpu.cache import STRIP, CpuCache, padded_head_dim
from tailrace.engine.kernels.cpu.levels import load_level
from tailrace.engine.kernels.cpu.tape import MAX_TAPED_TOKENS, Buffers, Tape
from tailrace.engine.kernels.memory import HugePageArena

INPUT_GROUP = 64
NO_WINDOW = 1 << 31


@dataclass(frozen=True, slots=True)
class CpuMatrix(Matrix):
    record: bytes  # a `Matrix` of csrc/matrix.h
    outputs: int
    inputs: int
    gated: bool
    memory: tuple[Tensor | None, ...]  # what the record points into


class CpuBackend(Backend):
    name = "cpu"
    device = torch.device("cpu")
    dtype = float32
    cache_dtype = torch.bfloat16

    def __init__(self, level: str, num_threads: int, quantized: bool = False) -> None:
        self.level = level
        self._quantized = quantized
        self._native = load_level(level)
        self._pool = self._native.new_pool(num_threads)
        self._arena = HugePageArena()
        self._pack, self._embed, self._linear = (
            getattr(self._native, f"{operation}_{'int8' if quantized else 'bfloat16'}")
            for operation in ("pack", "embed", "linear")
        )
        self._spec_records: dict[AttentionSpec, tuple[bytes, Tensor]] = {}
        self._last_batch: tuple[PagedBatch, bytes] | None = None
        self._buffers = Buffers()
        self._recording: Tape | None = None

    def _empty(self, tokens: int, width: int) -> Tensor:
        return self._buffers.lend(tokens, width) if self._recording else torch.empty(tokens, width, dtype=float32)

    def _run(self, kernel: Callable[..., None], out: Tensor, *arguments: object) -> Tensor:
        kernel(self._pool, *arguments, out.data_ptr())
        if self._recording:
            self._recording.calls.append(partial(kernel, self._pool, *arguments, out.data_ptr()))
        return out

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._pack_halves([(weight, bias)])

    def pack_gated(
        self, gate: Tensor, up: Tensor, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
    ) -> Matrix:
        return self._pack_halves([(gate, gate_bias), (up, up_bias)])

    def _pack_halves(self, halves: list[tuple[Tensor, Tensor | None]]) -> Matrix:
        outputs, inputs = halves[0][0].shape
        gated = len(halves) == 2
        columns = 2 * (outputs + -outputs % STRIP) if gated else outputs + -outputs % (2 * STRIP)
        memory = (
            self._arena.zeros(columns * (inputs + -inputs % INPUT_GROUP) * (1 if self._quantized else 2)),
            self._arena.zeros(4 * columns) if self._quantized else None,
            self._arena.zeros(4 * columns) if any(bias is not None for _, bias in halves) else None,
        )
        addresses = (0 if part is None else part.data_ptr() for part in memory)
        record = struct.pack("3P3q", *addresses, outputs, inputs, gated)
        for half, (weight, bias) in enumerate(halves):
            weight = weight.to("cpu", torch.bfloat16).contiguous()
            bias = None if bias is None else bias.to("cpu", float32).contiguous()
            bias_address = 0 if bias is None else _address(bias, (outputs,))
            self._pack(self._pool, record, half, _address(weight, (outputs, inputs), torch.bfloat16), bias_address)
        return CpuMatrix(record, outputs, inputs, gated, memory)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, CpuMatrix) and not matrix.gated
        tokens = token_ids.shape[0]
        dtype = int32 if token_ids.dtype is int32 else torch.int64
        out = torch.empty(tokens, matrix.inputs, dtype=float32)
        return self._run(self._embed, out, matrix.record, _address(token_ids, (tokens,), dtype), dtype.itemsize, tokens)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, CpuMatrix)
        rows = x.shape[0]
        out = self._empty(rows, matrix.outputs)
        return self._run(self._linear, out, matrix.record, _address(x, (rows, matrix.inputs)), rows)

    gated_linear = logits = linear  # a matrix knows whether it is gated

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, 0, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(residual, _address(x, residual.shape), weight, eps)

    def _norm(self, x: Tensor, update: int, weight: Tensor, eps: float) -> Tensor:
        rows, length = shape = x.shape
        arguments = _address(x, shape), update, _address(weight, (length,)), rows, length, eps
        return self._run(self._native.rms_norm, self._empty(rows, length), *arguments)

    def new_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> LayerCache:
        return CpuCache(num_blocks, num_kv_heads, head_dim)

    def cache_bytes_per_token(self, num_kv_heads: int, head_dim: int) -> int:
        return super().cache_bytes_per_token(num_kv_heads, padded_head_dim(head_dim))

    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, CpuCache)
        assert (cache.num_kv_heads, cache.head_dim) == (spec.num_kv_heads, spec.head_dim)
        if spec not in self._spec_records:
            self._spec_records[spec] = _spec_record(spec)
        last = self._last_batch
        if last is None or last[0] is not batch:  # every layer gets the same one
            last = self._last_batch = batch, _batch_record(batch)
        tokens, width = batch.slots.shape[0], spec.num_heads * spec.head_dim
        source = _address(qkv, (tokens, width + 2 * cache.num_kv_heads * spec.head_dim))
        records = (
            self._spec_records[spec][0],
            cache.record,
            self._recording.batch_record if self._recording else last[1],
        )
        return self._run(self._native.attention, self._empty(tokens, width), *records, source)

    def replayable(self, forward: Forward) -> Forward:
        tapes: dict[int, Tape] = {}

        def record_or_replay(hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
            tokens = batch.slots.shape[0]
            if tokens > MAX_TAPED_TOKENS:
                return forward(hidden, batch, caches)
            tape = tapes.get(tokens)
            if tape and tape.caches == caches and tape.hidden.shape == hidden.shape:
                return tape.replay(hidden, _batch_record(batch))
            tapes[tokens] = tape = self._record(forward, hidden, batch, caches)
            return tape.result.clone()

        return record_or_replay

    def _record(self, forward: Forward, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tape:
        # A tape keeps aliases, made by `detach`: holding a lent tensor itself would keep its buffer from other tapes.
        hidden = self._buffers.lend(*hidden.shape).copy_(hidden)
        tape = self._recording = Tape(list(caches), hidden.detach(), bytearray(_batch_record(batch)))
        try:
            tape.result = forward(hidden, batch, caches).detach()
        finally:
            self._recording = None
        return tape

    def replayed(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def in_place(x: Tensor) -> Tensor:
            result = function(x)
            return x if result is x else x.copy_(result)

        def call(x: Tensor) -> Tensor:
            if not self._recording:
                return function(x)
            self._recording.calls.append(partial(in_place, x.detach()))
            return in_place(x)

        return call

    def log_softmax(self, logits: Tensor) -> Tensor:
        logits = logits.contiguous()
        rows, length = shape = logits.shape
        return self._run(self._native.log_softmax, torch.empty_like(logits), _address(logits, shape), rows, length)

    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        logits = logits.contiguous()
        rows, length = shape = logits.shape
        columns = [column.contiguous() for column in (temperature, top_k, top_p, min_p, uniform)]
        settings = map(_address, columns, [(rows,)] * 5, (float32, int32, float32, float32, float32))
        out = torch.empty(rows, dtype=torch.int64)
        return self._run(self._native.sample, out, _address(logits, shape), rows, length, *settings)


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = float32) -> int:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        found = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        raise ValueError(f"expected a contiguous {dtype} {tuple(shape)} on the cpu, not {found}")
    return tensor.data_ptr()


def _spec_record(spec: AttentionSpec) -> tuple[bytes, Tensor]:
    """A `Spec` of csrc/attention.h, and the table of heads that it points to."""
    group_sizes = map(spec.kv_head_of.count, range(spec.num_kv_heads))
    first_heads = torch.tensor([0, *accumulate(group_sizes)], dtype=int32)
    rotary, norms = (0, 0, 0), (0, 0, 0.0)
    if spec.rotary is not None:
        positions, rotary_dim = spec.rotary.shape
        rotary = _address(spec.rotary, (positions, rotary_dim)), positions, rotary_dim
    if norm := spec.head_norm:
        norms = _address(norm.query_weight, (spec.head_dim,)), _address(norm.key_weight, (spec.head_dim,)), norm.eps
    record = struct.pack("2P2q2P2dq", first_heads.data_ptr(), *rotary, *norms, spec.scale, spec.window or NO_WINDOW)
    return record, first_heads


def _batch_record(batch: PagedBatch) -> bytes:
    """A `Batch` of csrc/attention.h."""
    tokens, (sequences, table_width) = batch.slots.shape[0], batch.block_tables.shape
    addresses = (
        _address(batch.positions, (tokens,), int32),
        _address(batch.slots, (tokens,), int32),
        _address(batch.query_starts, (sequences + 1,), int32),
        _address(batch.context_lengths, (sequences,), int32),
        _address(batch.block_tables, (sequences, table_width), int32),
    )
    return struct.pack("5P3q", *addresses, tokens, sequences, table_width)
