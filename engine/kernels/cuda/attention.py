"""Attention over the paged cache: one kernel for prompts, drafts and decoding.

A program takes a tile: some tokens of one sequence, with all the query heads of one KV head, so that they share each
load of keys and values. When there are too few tiles to fill the GPU, every context is split among several programs,
and a second launch merges their shares. The number of splits follows from shapes; their bounds, from the lengths.

For a row's bits not to depend on the batch, there is one tile for every load, and every context is cut at the same
positions into segments, whose shares are added in order: by the program that computed them all, or by a second launch.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import functools
import math
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, AttentionSpec, PagedBatch
from tailrace.engine.kernels.cuda.e4m3 import as_bytes
from tailrace.engine.kernels.cuda.gpu import HOPPER_SHARED_MEMORY, Gpu, await_inputs
from tailrace.engine.kernels.cuda.online_softmax import Keys, attend_range, finish, first_visible, fold, merge
from tailrace.engine.kernels.plain import PlainCache

MAX_SPLITS = 32
SEGMENT = 512  # keys
_MAX_SHARES = 2**25  # elements; a batch whose segments would take more is not split
_SMALLEST_DOT = 16


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    max_registers: int | None = None


def attend(
    queries: Tensor,
    qkv: Tensor,
    spec: AttentionSpec,
    cache: PlainCache,
    batch: PagedBatch,
    gpu: Gpu,
    is_invariant: bool,
) -> Tensor:
    """`queries` are normed and rotated; of `qkv`, only the gates are read."""
    first_heads, group = _head_groups(spec.kv_head_of, queries.device)
    tables, is_decode = batch.block_tables[cache.group], batch.max_query_length == 1
    num_sequences, max_keys = len(tables), tables.shape[1] * TOKENS_PER_BLOCK
    padded_dim = max(triton.next_power_of_2(spec.head_dim), _SMALLEST_DOT)
    load = (False, 0) if is_invariant else (is_decode, len(queries))
    tile = _choose_tile(*load, group, padded_dim, queries.element_size(), gpu)
    if cache.keys.itemsize == 1:  # widened keys and values take registers of their own
        tile = tile._replace(keys=min(tile.keys, 64))
    num_tiles = num_sequences + (0 if is_decode else len(queries) // (tile.rows // group))

    wanted = min(2 * gpu.num_multiprocessors // (num_tiles * spec.num_kv_heads), MAX_SPLITS)
    num_splits = num_shares = max(min(wanted, triton.cdiv(max_keys, SEGMENT if is_invariant else tile.keys)), 1)
    if is_invariant:
        num_shares = triton.cdiv(max_keys, SEGMENT)
        num_splits = num_splits if queries.numel() * num_shares <= _MAX_SHARES else 1
    num_rows, output = len(queries) * spec.num_heads, torch.empty_like(queries)
    shares = queries.new_empty((num_rows * num_shares if num_splits > 1 else 1, spec.head_dim), dtype=torch.float32)
    log_totals = shares.new_empty(len(shares))
    gates = qkv if spec.has_gate else None
    # A step with no image passes a stand-in, so that the first image finds its kernel compiled.
    last_visible = batch.positions if batch.last_visible is None else batch.last_visible

    def launch(num_splits: int, reads_shares: bool) -> None:
        _attend[(spec.num_kv_heads, num_tiles, num_splits)](
            queries,
            as_bytes(cache.keys),
            as_bytes(cache.values),
            spec.cache_scales,
            output,
            shares,
            log_totals,
            first_heads,
            batch.query_starts,
            batch.context_lengths,
            tables,
            last_visible if spec.sees_ahead and not is_decode else None,
            spec.sinks,
            gates,
            tables.shape[1],
            num_sequences,
            num_shares,
            int(batch.last_visible is not None),
            (spec.logit_cap or spec.scale) * math.log2(math.e),
            spec.logit_cap and spec.scale / spec.logit_cap,
            NUM_HEADS=spec.num_heads,
            GATES_WIDTH=spec.input_width,
            GROUP=group,
            WINDOW=spec.window and min(spec.window, 2**30),
            IS_CHUNKED=spec.is_chunked,
            IS_DECODE=is_decode,
            SEGMENT=SEGMENT if is_invariant else None,
            READS_SHARES=reads_shares,
            ROWS=tile.rows,
            KEYS=Keys(spec.num_kv_heads, spec.head_dim, padded_dim, tile.keys),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.max_registers,
            launch_pdl=gpu.has_dependent_launch,
            enable_fp_fusion=not is_invariant,  # or each variant could fuse other products with their sums
        )

    launch(num_splits, False)
    if num_splits > 1 and is_invariant:
        launch(1, True)
    elif num_splits > 1:
        shape = spec.num_heads, spec.input_width, spec.head_dim, padded_dim, MAX_SPLITS
        merge[(num_rows,)](
            shares, log_totals, output, spec.sinks, gates, num_splits, *shape, launch_pdl=gpu.has_dependent_launch
        )
    return output


def _choose_tile(is_decode: bool, num_tokens: int, group: int, padded_dim: int, element_bytes: int, gpu: Gpu) -> Tile:
    least_rows = max(triton.next_power_of_2(group), _SMALLEST_DOT)
    has_room = gpu.shared_memory >= HOPPER_SHARED_MEMORY and element_bytes == 2 and least_rows <= 64
    if has_room and padded_dim == 256 and not is_decode and num_tokens > 2048:
        return Tile(128, 32, 8, 3)  # the largest that keeps to the registers
    if has_room and padded_dim <= 128:
        if is_decode:  # these three were the fastest on an H200
            return Tile(least_rows, 64, 4, 3 if num_tokens > 64 else 5)
        return Tile(64, 64, 4, 3) if num_tokens <= 2048 else Tile(128, 128 if padded_dim > 64 else 64, 8, 5)
    # Hopper's fast products need 64 rows; float32 has none, and would run out of registers.
    rows = max(least_rows, 64 if not is_decode and element_bytes == 2 and padded_dim <= 256 else 0)
    # The most keys that neither spill registers nor, with their values and a second stage, pass the shared memory.
    tile_bytes = 16384 if rows == _SMALLEST_DOT and element_bytes == 2 else 8192
    keys = min(max(tile_bytes * (gpu.shared_memory // (99 * 1024) or 1) // (padded_dim * element_bytes), 16), 64)
    # Left to itself, the assembler may spill a few registers to get below a round number.
    return Tile(rows, keys, 8 if rows * padded_dim >= 16 * 512 else 4, 2, max_registers=255)


@functools.cache
def _head_groups(kv_head_of: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Where each KV head's query heads start, and the most that one has. The run before a capture fills this in."""
    firsts = [bisect_left(kv_head_of, kv_head) for kv_head in range(kv_head_of[-1] + 2)]
    return torch.tensor(firsts, dtype=torch.int32, device=device), max(end - first for first, end in pairwise(firsts))


# Triton would otherwise compile anew, while requests wait, whenever one of these is 1 or a multiple of 16.
_BY_STEP = [
    "query_starts",
    "lengths",
    "tables",
    "last_visible",
    "table_width",
    "num_sequences",
    "num_shares",
    "is_ahead",
]


@triton.jit(do_not_specialize=_BY_STEP)
def _attend(
    queries,
    keys,
    values,
    cache_scales,
    output,
    shares,  # [tokens, heads, num_shares, head_dim]
    log_totals,  # [tokens, heads, num_shares]: log2 of the sum of a share's weights
    first_heads,
    query_starts,
    lengths,
    tables,
    last_visible,
    sinks,
    gates,
    table_width,
    num_sequences,
    num_shares,
    is_ahead,  # whether `last_visible` counts
    scale,  # for exp2
    tanh_scale,  # with a cap, this and a tanh come first
    NUM_HEADS: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    IS_DECODE: tl.constexpr,
    SEGMENT: tl.constexpr,
    READS_SHARES: tl.constexpr,  # an earlier launch has computed the segments
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    HEAD_DIM: tl.constexpr = KEYS.head_dim
    PADDED_DIM: tl.constexpr = KEYS.padded_dim
    await_inputs()
    kv_head, split, num_splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    if IS_DECODE:
        sequence, first_token = tl.program_id(1), 0
    else:
        sequence, first_token = find_tile(query_starts, num_sequences, ROWS // GROUP)
    start = tl.load(query_starts + sequence)
    num_tokens = tl.load(query_starts + sequence + 1) - start
    num_earlier = tl.load(lengths + sequence) - num_tokens
    first_head, end_head = tl.load(first_heads + kv_head), tl.load(first_heads + kv_head + 1)
    end_token = tl.minimum(first_token + ROWS // GROUP, num_tokens)
    if first_token >= end_token:
        return

    tokens = first_token + tl.arange(0, ROWS) // GROUP
    heads = first_head + tl.arange(0, ROWS) % GROUP
    rows = (start + tokens).to(tl.int64) * NUM_HEADS + heads
    is_row = (tokens < end_token) & (heads < end_head)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = is_row[:, None] & (dims < HEAD_DIM)
    tile = tl.load(queries + rows[:, None] * HEAD_DIM + dims, inside, 0)

    # Each row sees the keys from its `firsts` to its `lasts`. Some row sees those from `oldest` to before `end`.
    firsts, lasts = first_visible(num_earlier + tokens, WINDOW, IS_CHUNKED), num_earlier + tokens
    oldest, end = first_visible(num_earlier + first_token, WINDOW, IS_CHUNKED), num_earlier + end_token
    seen_by_all = first_visible(end - 1, WINDOW, IS_CHUNKED), num_earlier + first_token + 1
    if last_visible is not None:
        ahead = tl.load(last_visible + start + tokens, is_row & (is_ahead != 0), 0)
        lasts, end = tl.maximum(lasts, ahead), tl.maximum(end, tl.max(ahead) + 1)
    cached = keys, values, tables + sequence.to(tl.int64) * table_width, kv_head, oldest
    if cache_scales is not None:
        if tanh_scale is None:
            scale *= tl.load(cache_scales + 2 * kv_head)
        else:
            tanh_scale *= tl.load(cache_scales + 2 * kv_head)
    view = tile, firsts, lasts, scale
    begin = oldest // KEYS.count * KEYS.count

    if SEGMENT is None:
        span = tl.cdiv(end - begin, num_splits * KEYS.count) * KEYS.count
        begin += split * span
        mixed, log_total = attend_range(
            view, cached, begin, tl.minimum(begin + span, end), seen_by_all, tanh_scale, WINDOW, IS_DECODE, KEYS
        )
        mixed = _unscaled(mixed, cache_scales, kv_head)
        if num_splits > 1:
            tl.store(shares + (rows * num_shares + split)[:, None] * HEAD_DIM + dims, mixed, inside)
            tl.store(log_totals + rows * num_shares + split, log_total, is_row)
    else:
        peak = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
        for segment in range(oldest // SEGMENT + split, tl.cdiv(end, SEGMENT), num_splits):
            own = rows * num_shares + segment
            if READS_SHARES:
                share = tl.load(shares + own[:, None] * HEAD_DIM + dims, inside, 0)
                log_share = tl.load(log_totals + own, is_row, 0)
            else:
                first_key, end_key = tl.maximum(segment * SEGMENT, begin), tl.minimum((segment + 1) * SEGMENT, end)
                share, log_share = attend_range(
                    view, cached, first_key, end_key, seen_by_all, tanh_scale, WINDOW, IS_DECODE, KEYS
                )
            if num_splits > 1:
                tl.store(shares + own[:, None] * HEAD_DIM + dims, share, inside)
                tl.store(log_totals + own, log_share, is_row)
            else:
                peak, total, mixed = fold(peak, total, mixed, log_share, share)
        mixed, log_total = _unscaled(mixed * (1 / total)[:, None], cache_scales, kv_head), peak + tl.log2(total)
    if num_splits == 1:
        mixed = finish(
            mixed, log_total[:, None], rows[:, None], dims, inside, sinks, gates, NUM_HEADS, GATES_WIDTH, HEAD_DIM
        )
        tl.store(output + rows[:, None] * HEAD_DIM + dims, mixed, inside)


@triton.jit
def _unscaled(mixed, cache_scales, kv_head):
    return mixed if cache_scales is None else mixed * tl.load(cache_scales + 2 * kv_head + 1)


@triton.jit
def find_tile(query_starts, num_sequences, TOKENS: tl.constexpr):
    """This program's sequence and first token. Sequence `s` has the tiles from `query_starts[s] // TOKENS + s` on.

    That leaves room for all of each sequence's tokens, and at most one tile of it idle. Tiles are the grid's axis 1.
    """
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # a prompt's last tiles take longest, so they start first
    low = tl.zeros_like(tile)
    high = num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low, (tile - tl.load(query_starts + low) // TOKENS - low) * TOKENS
