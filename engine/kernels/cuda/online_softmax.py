"""Attention's arithmetic: a tile of queries against a range of cached keys, and the merging of such ranges.

A range gives a share: the mean of its values by their weights, and log2 of the sum of those weights. Scores are scaled
for exp2 throughout.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from dataclasses import dataclass

import triton
import triton.language as tl

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.cuda.e4m3 import widened
from tailrace.engine.kernels.cuda.gpu import await_inputs

_BLOCK = tl.constexpr(TOKENS_PER_BLOCK)


@dataclass(frozen=True, slots=True)
class Keys:
    """The shape of the cache, and of the keys that are loaded at once. It is a constant of the kernel."""

    num_heads: int
    head_dim: int
    padded_dim: int
    count: int


@triton.jit
def first_visible(positions, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr):
    if WINDOW is None:
        firsts = 0
    elif IS_CHUNKED:
        firsts = positions - positions % WINDOW
    else:
        firsts = tl.maximum(positions + 1 - WINDOW, 0)
    return firsts


@triton.jit
def attend_range(
    view, cached, begin, end, seen_by_all, tanh_scale, WINDOW: tl.constexpr, IS_DECODE: tl.constexpr, KEYS: tl.constexpr
):
    """The share of the keys from `begin`, a multiple of `KEYS.count`. Those that every row sees need no mask."""
    tile = view[0]
    peak = tl.full([tile.shape[0]], -1e30, tl.float32)  # finite, since a row may see none of the keys so far
    state = peak, tl.zeros([tile.shape[0]], tl.float32), tl.zeros(tile.shape, tl.float32)
    if not IS_DECODE:
        clear_end = tl.maximum(tl.minimum(end, seen_by_all[1]) // KEYS.count * KEYS.count, begin)
        if WINDOW is not None:
            clear_begin = tl.minimum(tl.maximum(tl.cdiv(seen_by_all[0], KEYS.count) * KEYS.count, begin), clear_end)
            state = _accumulate(state, view, cached, begin, clear_begin, tanh_scale, WINDOW, True, KEYS)
            begin = clear_begin
        state = _accumulate(state, view, cached, begin, clear_end, tanh_scale, WINDOW, False, KEYS)
        begin = clear_end
    peak, total, mixed = _accumulate(state, view, cached, begin, end, tanh_scale, WINDOW, True, KEYS)
    total = tl.maximum(total, 1e-30)  # it is 0 in an empty share, which its peak then rules out
    return mixed * (1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def _accumulate(
    state, view, cached, begin, end, tanh_scale, WINDOW: tl.constexpr, MASKS: tl.constexpr, KEYS: tl.constexpr
):
    peak, total, mixed = state
    tile, firsts, lasts, scale = view
    keys, values, table, kv_head, oldest = cached
    dims = tl.arange(0, KEYS.padded_dim)[None, :]
    for first_key in range(begin, end, KEYS.count):
        seen = first_key + tl.arange(0, KEYS.count)
        # The cache past the end or behind the window may hold NaN, which a weight of 0 would not remove. So a key
        # outside them repeats the nearest one inside, and is masked below.
        near = tl.minimum(seen, end - 1) if MASKS else seen
        if MASKS and WINDOW is not None:
            near = tl.maximum(near, oldest)
        blocks = tl.load(table + near // _BLOCK).to(tl.int64)
        offsets = ((blocks * KEYS.num_heads + kv_head) * _BLOCK + near % _BLOCK)[:, None] * KEYS.head_dim + dims
        seen_keys = widened(_load_heads(keys + offsets, dims, KEYS), tile.dtype)
        scores = tl.dot(tile, tl.trans(seen_keys), input_precision="ieee")
        if tanh_scale is not None:
            scores = 2 * tl.sigmoid(scores * (2 * tanh_scale)) - 1
        if MASKS:
            is_visible = seen[None, :] <= tl.minimum(lasts, end - 1)[:, None]
            if WINDOW is not None:
                is_visible &= seen[None, :] >= firsts[:, None]
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        seen_values = widened(_load_heads(values + offsets, dims, KEYS), tile.dtype)
        mixed = tl.dot(weights.to(tile.dtype), seen_values, mixed * fade[:, None], input_precision="ieee")
    return peak, total, mixed


@triton.jit
def _load_heads(pointers, dims, KEYS: tl.constexpr):
    return tl.load(pointers) if KEYS.head_dim == KEYS.padded_dim else tl.load(pointers, dims < KEYS.head_dim, 0)


@triton.jit
def fold(peak, total, mixed, log_share, share):
    """Add one more share to a running sum. An empty one changes no bit of a row's result, wherever it comes."""
    new_peak = tl.maximum(peak, log_share)
    fade, weight = tl.exp2(peak - new_peak), tl.exp2(log_share - new_peak)
    return new_peak, total * fade + weight, mixed * fade[:, None] + share * weight[:, None]


@triton.jit
def finish(
    mixed,
    log_total,
    rows,
    dims,
    inside,
    sinks,
    gates,
    NUM_HEADS: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """What follows the softmax over a whole context. `rows` count through tokens and their heads."""
    if sinks is not None:
        mixed *= 1 / (1 + tl.exp2(tl.load(sinks + rows % NUM_HEADS) * 1.4426950408889634 - log_total))
    if gates is not None:
        own = gates + rows // NUM_HEADS * GATES_WIDTH + (2 * (rows % NUM_HEADS) + 1) * HEAD_DIM + dims
        mixed *= tl.sigmoid(tl.load(own, inside, 0).to(tl.float32))
    return mixed


@triton.jit(do_not_specialize=["num_splits"])
def merge(
    shares,
    log_totals,
    output,
    sinks,
    gates,
    num_splits,
    NUM_HEADS: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """A program adds up all the shares of one head of one token at once."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, PADDED_DIM)
    own, is_split, inside = row * num_splits + splits, splits < num_splits, dims < HEAD_DIM
    logs = tl.load(log_totals + own, is_split, float("-inf"))
    parts = tl.load(shares + own[:, None] * HEAD_DIM + dims[None, :], is_split[:, None] & inside[None, :], 0)
    peak = tl.max(logs)
    weights = tl.exp2(logs - peak)
    total = tl.sum(weights)
    mixed = tl.sum(parts * weights[:, None], 0) / total
    mixed = finish(mixed, peak + tl.log2(total), row, dims, inside, sinks, gates, NUM_HEADS, GATES_WIDTH, HEAD_DIM)
    tl.store(output + row * HEAD_DIM + dims, mixed, inside)
