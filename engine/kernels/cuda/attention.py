"""Causal attention over the paged cache: one kernel for prompts, drafts and decoding.

A program takes a tile: some tokens of one sequence, with all the query heads of one KV head, so that they share each
load of keys and values. When there are too few tiles to fill the GPU, every context is split among several programs,
and a second kernel merges their shares. The number of splits follows from shapes; their bounds, from the lengths.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import functools
import math
from bisect import bisect_left
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, AttentionSpec, PagedBatch
from tailrace.engine.kernels.plain import PlainCache

MAX_SPLITS = 32
_NO_WINDOW = 2**30
_SMALLEST_DOT = 16


def attend(
    queries: Tensor, spec: AttentionSpec, cache: PlainCache, batch: PagedBatch, num_multiprocessors: int
) -> Tensor:
    first_heads, group = _head_groups(spec.kv_head_of, queries.device)
    tables = batch.block_tables[cache.group]
    (num_sequences, table_width), is_decode = tables.shape, batch.max_query_length == 1
    padded_dim = max(triton.next_power_of_2(spec.head_dim), _SMALLEST_DOT)
    # Hopper's fast products need 64 rows; float32 has none, and would run out of registers.
    num_rows = 64 if not is_decode and queries.element_size() == 2 and padded_dim <= 256 else _SMALLEST_DOT
    num_rows = max(num_rows, triton.next_power_of_2(group))
    num_keys = _keys_at_once(num_rows, padded_dim, queries.element_size())
    num_tiles = num_sequences + (0 if is_decode else len(queries) // (num_rows // group))

    wanted = 2 * num_multiprocessors // (num_tiles * spec.num_kv_heads)
    num_splits = max(min(wanted, MAX_SPLITS, triton.cdiv(table_width * TOKENS_PER_BLOCK, num_keys)), 1)
    output = torch.empty_like(queries)
    num_shares = len(queries) * spec.num_heads * num_splits if num_splits > 1 else 1
    shares = queries.new_empty((num_shares, spec.head_dim), dtype=torch.float32)
    log_totals = queries.new_empty(num_shares, dtype=torch.float32)
    _attend[(num_tiles, spec.num_kv_heads, num_splits)](
        queries,
        cache.keys,
        cache.values,
        output,
        shares,
        log_totals,
        first_heads,
        batch.query_starts,
        batch.context_lengths,
        tables,
        table_width,
        num_sequences,
        min(spec.window or _NO_WINDOW, _NO_WINDOW),
        spec.scale * math.log2(math.e),
        NUM_HEADS=spec.num_heads,
        NUM_KV_HEADS=spec.num_kv_heads,
        HEAD_DIM=spec.head_dim,
        GROUP=group,
        BLOCK=TOKENS_PER_BLOCK,
        IS_DECODE=is_decode,
        ROWS=num_rows,
        KEYS=num_keys,
        PADDED_DIM=padded_dim,
        num_warps=8 if num_rows * padded_dim > 64 * 128 else 4,
        num_stages=2,
        maxnreg=255,  # left to itself, the assembler may spill a few to get below a round number
    )
    if num_splits > 1:
        _merge[(len(queries) * spec.num_heads,)](
            shares, log_totals, output, num_splits, spec.head_dim, MAX_SPLITS, padded_dim
        )
    return output


def _keys_at_once(num_rows: int, padded_dim: int, element_bytes: int) -> int:
    """The most that neither spill registers nor, with their values and a second stage, pass 99 KiB of shared memory."""
    tile_bytes = 16384 if num_rows == _SMALLEST_DOT and element_bytes == 2 else 8192
    return max(min(tile_bytes // (padded_dim * element_bytes), 64), _SMALLEST_DOT)


@functools.cache
def _head_groups(kv_head_of: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Where each KV head's query heads start, and the most that one has. The run before a capture fills this in."""
    firsts = [bisect_left(kv_head_of, kv_head) for kv_head in range(kv_head_of[-1] + 2)]
    return torch.tensor(firsts, dtype=torch.int32, device=device), max(end - first for first, end in pairwise(firsts))


# Triton would otherwise compile anew, while requests wait, whenever one of these is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["query_starts", "lengths", "tables", "table_width", "num_sequences", "window"])
def _attend(
    queries,
    keys,
    values,
    output,
    shares,  # [tokens, heads, splits, head_dim]
    log_totals,  # [tokens, heads, splits]: log2 of the sum of a share's weights
    first_heads,
    query_starts,
    lengths,
    tables,
    table_width,
    num_sequences,
    window,
    scale,  # for exp2
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DECODE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    kv_head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if IS_DECODE:
        sequence, first_token = tl.program_id(0), 0
    else:
        sequence, first_token = _find_tile(query_starts, num_sequences, ROWS // GROUP)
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

    oldest = tl.maximum(num_earlier + first_token + 1 - window, 0)
    span = tl.cdiv(num_earlier + end_token - oldest, num_splits * KEYS) * KEYS
    begin = oldest + split * span
    end = tl.minimum(begin + span, num_earlier + end_token)
    table = tables + sequence.to(tl.int64) * table_width

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see none of the keys so far
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for first_key in range(begin, end, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // BLOCK, seen < end, 0).to(tl.int64)
        cached = ((blocks * NUM_KV_HEADS + kv_head) * BLOCK + seen % BLOCK)[:, None] * HEAD_DIM + dims
        is_cached = (seen < end)[:, None] & (dims < HEAD_DIM)  # the rest of a block may hold another sequence's NaN
        scores = tl.dot(tile, tl.trans(tl.load(keys + cached, is_cached, 0)), input_precision="ieee") * scale
        ages = (num_earlier + tokens)[:, None] - seen[None, :]
        scores = tl.where((ages >= 0) & (ages < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(tile.dtype), tl.load(values + cached, is_cached, 0), mixed, input_precision="ieee")

    total = tl.maximum(total, 1.0)  # it is less only in an empty share, which its peak then rules out
    mixed *= (1 / total)[:, None]
    if num_splits == 1:
        tl.store(output + rows[:, None] * HEAD_DIM + dims, mixed, inside)
    else:
        tl.store(shares + (rows * num_splits + split)[:, None] * HEAD_DIM + dims, mixed, inside)
        tl.store(log_totals + rows * num_splits + split, peak + tl.log2(total), is_row)


@triton.jit
def _find_tile(query_starts, num_sequences, TOKENS: tl.constexpr):
    """This program's sequence and first token. Sequence `s` has the tiles from `query_starts[s] // TOKENS + s` on.

    That leaves room for all of each sequence's tokens, and at most one tile of it idle.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    low = tl.zeros_like(tile)
    high = num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low, (tile - tl.load(query_starts + low) // TOKENS - low) * TOKENS


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    shares, log_totals, output, num_splits, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, PADDED_DIM: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, PADDED_DIM)
    own, is_split = row * num_splits + splits, splits < num_splits
    logs = tl.load(log_totals + own, is_split, float("-inf"))
    parts = tl.load(shares + own[:, None] * HEAD_DIM + dims[None, :], is_split[:, None] & (dims < HEAD_DIM)[None, :], 0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(output + row * HEAD_DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)
