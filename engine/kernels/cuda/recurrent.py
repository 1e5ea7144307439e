"""The recurrent operations in Triton. A program takes its part of one sequence's state through all its tokens.

So no two programs touch the same part of a slot, and a target may be the source. The scan is token by token, for
prompts and decoding alike; a head's matrix lies with the value dimension first.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import PagedBatch
from tailrace.engine.kernels.caches import StateCache
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs
from tailrace.engine.kernels.recurrent import L2_NORM_EPS, ConvSpec, GatedNormSpec, RecurrentKernels, ScanSpec

CONV_TOKENS, CONV_CHANNELS = 16, 64
SCAN_COLUMNS = 16  # value dimensions for a program
SCAN_ELEMENTS_PER_WARP = 2048
BATCH_FIELDS = ["starts", "sources", "targets"]  # slices of a buffer, whose alignment varies from step to step


class CudaRecurrent(RecurrentKernels):
    """The Triton twin of `PlainRecurrent`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def causal_conv(self, projected: Tensor, spec: ConvSpec, cache: StateCache, batch: PagedBatch) -> Tensor:
        width, channels = spec.weight.shape
        output, padded_width = projected.new_empty(len(projected), channels), triton.next_power_of_2(width)
        _causal_conv[(triton.cdiv(channels, CONV_CHANNELS), len(batch.state_sources))](
            projected.contiguous(),
            spec.weight,
            spec.bias,
            cache.states,
            batch.query_starts,
            batch.state_sources,
            batch.state_targets,
            output,
            STRIDE=projected.shape[1],
            NUM_CHANNELS=channels,
            WIDTH=width,
            IS_GATED=spec.is_gated,
            SLOT_SIZE=cache.states.stride(0),
            STATE_OFFSET=spec.state_offset,
            TOKENS=max(CONV_TOKENS, padded_width),
            PADDED_WIDTH=padded_width,
            CHANNELS=CONV_CHANNELS,
            launch_pdl=self._gpu.has_dependent_launch,
        )
        return output

    def delta_rule(
        self, qkv: Tensor, projected: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        return _run_scan(qkv.contiguous(), projected, None, spec, cache, batch, self._gpu)

    def mamba2(
        self, qkv: Tensor, projected: Tensor, skips: Tensor, spec: ScanSpec, cache: StateCache, batch: PagedBatch
    ) -> Tensor:
        return _run_scan(qkv.contiguous(), projected, skips, spec, cache, batch, self._gpu)

    def gated_norm(self, x: Tensor, projected: Tensor, spec: GatedNormSpec) -> Tensor:
        output, groups = x.new_empty(x.shape), x.shape[1] // spec.group_size
        padded = triton.next_power_of_2(spec.group_size)
        _gated_norm[(len(x), groups)](
            x.contiguous(),
            projected.contiguous(),
            spec.weight,
            output,
            float(spec.eps),
            STRIDE=projected.shape[1],
            GATE_COLUMN=spec.gate_column,
            GATES_FIRST=spec.gates_first,
            GROUPS=groups,
            SIZE=spec.group_size,
            PADDED=padded,
            num_warps=min(max(padded // 512, 1), 16),
            launch_pdl=self._gpu.has_dependent_launch,
        )
        return output


def _run_scan(
    qkv: Tensor, projected: Tensor, skips: Tensor | None, spec: ScanSpec, cache: StateCache, batch: PagedBatch, gpu: Gpu
) -> Tensor:
    """Mamba-2 with `skips`, and the delta rule without. What needs no state is done first, in parallel."""
    tokens, heads, padded_dim = len(qkv), spec.num_heads, triton.next_power_of_2(spec.key_dim)
    normalized = qkv.new_empty(tokens, 2 * spec.num_key_heads * spec.key_dim) if skips is None else None
    decays, rates = (qkv.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
    sizes = {"KEY_HEADS": spec.num_key_heads, "HEADS": heads, "KEY_DIM": spec.key_dim, "PADDED_DIM": padded_dim}
    _prepare_scan[(tokens, spec.num_key_heads)](
        qkv,
        projected.contiguous(),
        spec.decay_rates,
        spec.step_biases,
        normalized,
        decays,
        rates,
        *(min(float(limit), torch.finfo(torch.float32).max) for limit in spec.step_limits),
        L2_NORM_EPS,
        QKV_STRIDE=spec.qkv_width,
        STRIDE=projected.shape[1],
        STEP_COLUMN=spec.step_column,
        PADDED_GROUP=triton.next_power_of_2(heads // spec.num_key_heads),
        **sizes,
        num_warps=1,
        launch_pdl=gpu.has_dependent_launch,
    )
    queries_and_keys = qkv if normalized is None else normalized
    output = qkv.new_empty(tokens, heads * spec.value_dim)
    _scan[(triton.cdiv(spec.value_dim, SCAN_COLUMNS), heads, len(batch.state_sources))](
        queries_and_keys,
        qkv,
        decays,
        rates,
        skips,
        cache.states,
        batch.query_starts,
        batch.state_sources,
        batch.state_targets,
        output,
        KEY_STRIDE=queries_and_keys.shape[1],
        QKV_STRIDE=spec.qkv_width,
        SLOT_SIZE=cache.states.stride(0),
        VALUE_DIM=spec.value_dim,
        COLUMNS=SCAN_COLUMNS,
        **sizes,
        num_warps=max(SCAN_COLUMNS * padded_dim // SCAN_ELEMENTS_PER_WARP, 1),
        launch_pdl=gpu.has_dependent_launch,
    )
    return output


@triton.jit(do_not_specialize=BATCH_FIELDS)
def _causal_conv(
    projected,
    weights,
    biases,
    states,
    starts,
    sources,
    targets,
    output,
    STRIDE: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    STATE_OFFSET: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """A tile is `[tokens, ages, channels]`: each token's window, from the oldest input to its own."""
    ages = tl.arange(0, PADDED_WIDTH)[None, :, None]
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    is_channel = channels < NUM_CHANNELS
    taps = tl.load(weights + ages * NUM_CHANNELS + channels, is_channel & (ages < WIDTH), 0)
    bias = tl.load(biases + channels, is_channel, 0)
    await_inputs()
    sequence = tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    history = states + STATE_OFFSET + channels
    source = tl.load(sources + sequence).to(tl.int64) * SLOT_SIZE

    for first in range(start, end, TOKENS):
        tokens = first + tl.arange(0, TOKENS)[:, None, None]
        is_output = (tokens < end) & is_channel
        in_window = is_output & (ages < WIDTH)
        rows = tokens + ages - (WIDTH - 1)
        inputs = projected + rows.to(tl.int64) * STRIDE + channels
        window = tl.load(inputs, in_window & (rows >= start), 0).to(tl.float32)
        if IS_GATED:
            window *= tl.load(inputs + NUM_CHANNELS, in_window & (rows >= start), 0).to(tl.float32)
        window += tl.load(history + source + (rows - start + WIDTH - 1) * NUM_CHANNELS, in_window & (rows < start), 0)
        total = tl.sum(window * taps, 1, keep_dims=True) + bias
        if IS_GATED:
            gates = projected + tokens.to(tl.int64) * STRIDE + 2 * NUM_CHANNELS + channels
            total *= tl.load(gates, is_output, 0).to(tl.float32)
        else:
            total *= tl.sigmoid(total)
        tl.store(output + tokens.to(tl.int64) * NUM_CHANNELS + channels, total, is_output)

        target = tl.load(targets + tokens, tokens < end, 0).to(tl.int64)
        tl.debug_barrier()  # only the first tile reads the source, and every thread must have before it is overwritten
        saved = history + target * SLOT_SIZE + (ages - 1) * NUM_CHANNELS
        tl.store(saved, window, in_window & (ages > 0) & (target != 0))


@triton.jit
def _prepare_scan(
    qkv,
    projected,
    decay_rates,
    step_biases,
    normalized,
    decays,
    rates,
    min_step,
    max_step,
    eps,
    QKV_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    STEP_COLUMN: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """For one token and key head: its heads' log decays and rates and, for the delta rule, its query and key."""
    await_inputs()
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.arange(0, PADDED_GROUP)
    heads, is_head = key_head * (HEADS // KEY_HEADS) + members, members < HEADS // KEY_HEADS
    columns = projected + token * STRIDE + STEP_COLUMN + heads
    x = tl.load(columns, is_head, 0).to(tl.float32) + tl.load(step_biases + heads, is_head, 0)
    small = tl.exp(-tl.abs(x))  # adding 1 would round away most of a small one, so there the log is taken as a series
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    step = tl.minimum(tl.maximum(tl.maximum(x, 0) + log1p, min_step), max_step)
    tl.store(decays + token * HEADS + heads, -step * tl.load(decay_rates + heads, is_head, 0), is_head)
    if normalized is not None:
        rate = tl.sigmoid(tl.load(columns + HEADS, is_head, 0).to(tl.float32))
        is_key, dims = tl.arange(0, 2)[:, None], tl.arange(0, PADDED_DIM)[None, :]
        offsets = (is_key * KEY_HEADS + key_head) * KEY_DIM + dims
        pair = tl.load(qkv + token * QKV_STRIDE + offsets, dims < KEY_DIM, 0).to(tl.float32)
        pair *= tl.rsqrt(tl.sum(pair * pair, 1, keep_dims=True) + eps) * tl.where(is_key == 1, 1.0, KEY_DIM**-0.5)
        tl.store(normalized + token * (2 * KEY_HEADS * KEY_DIM) + offsets, pair, dims < KEY_DIM)
    else:
        rate = step
    tl.store(rates + token * HEADS + heads, rate, is_head)


@triton.jit(do_not_specialize=BATCH_FIELDS)
def _scan(
    queries_and_keys,
    qkv,
    decays,
    rates,
    skips,
    states,
    starts,
    sources,
    targets,
    output,
    KEY_STRIDE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    await_inputs()
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    dims, own = tl.arange(0, PADDED_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_own = (dims < KEY_DIM) | (KEY_DIM == PADDED_DIM), (own < VALUE_DIM) | (VALUE_DIM % COLUMNS == 0)
    features, inside = head * VALUE_DIM + own, is_own[:, None] & is_dim[None, :]
    saved = states + features[:, None] * KEY_DIM + dims[None, :]
    queries = queries_and_keys + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    values = qkv + 2 * KEY_HEADS * KEY_DIM + features
    if skips is not None:
        skip = tl.load(skips + head)

    state = tl.load(saved + tl.load(sources + sequence).to(tl.int64) * SLOT_SIZE, inside & (start < end), 0)
    for token in tl.range(start.to(tl.int64), end.to(tl.int64), num_stages=4):
        query = tl.load(queries + token * KEY_STRIDE, is_dim, 0).to(tl.float32)[None, :]
        key = tl.load(queries + token * KEY_STRIDE + KEY_HEADS * KEY_DIM, is_dim, 0).to(tl.float32)[None, :]
        value = tl.load(values + token * QKV_STRIDE, is_own, 0).to(tl.float32)
        rate, target = tl.load(rates + token * HEADS + head), tl.load(targets + token).to(tl.int64)
        state *= tl.exp(tl.load(decays + token * HEADS + head))
        if skips is None:
            state += (rate * (value - tl.sum(state * key, 1)))[:, None] * key
            read = tl.sum(state * query, 1)
        else:
            state += (rate * value)[:, None] * key
            read = tl.sum(state * query, 1) + skip * value
        tl.store(output + token * (HEADS * VALUE_DIM) + features, read, is_own)
        if target != 0:
            tl.store(saved + target * SLOT_SIZE, state, inside)


@triton.jit
def _gated_norm(
    x,
    projected,
    weights,
    output,
    eps,
    STRIDE: tl.constexpr,
    GATE_COLUMN: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    await_inputs()
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    features, inside = group * SIZE + tl.arange(0, PADDED), tl.arange(0, PADDED) < SIZE
    row = tl.load(x + token * (GROUPS * SIZE) + features, inside, 0).to(tl.float32)
    gates = tl.load(projected + token * STRIDE + GATE_COLUMN + features, inside, 0).to(tl.float32)
    gated = row * gates * tl.sigmoid(gates)
    if weights is not None:
        measured = gated if GATES_FIRST else row
        gated *= tl.rsqrt(tl.sum(measured * measured) / SIZE + eps) * tl.load(weights + features, inside, 0)
    tl.store(output + token * (GROUPS * SIZE) + features, gated, inside)
