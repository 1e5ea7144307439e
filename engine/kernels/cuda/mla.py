"""Multi-head latent attention over the paged cache: one kernel for prompts, drafts and decoding.

Queries are first taken into the latents' space. Then all heads read the same keys, and those are the values too, so a
program loads each latent once for a tile of tokens and heads. Contexts are split as in `attention.py`, except that for
a row's bits not to depend on the batch there is one tile for every load, and no context is split.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, Matrix, MlaSpec, PagedBatch
from tailrace.engine.kernels.caches import LatentCache
from tailrace.engine.kernels.cuda import matmul
from tailrace.engine.kernels.cuda.attention import MAX_SPLITS, Tile, find_tile
from tailrace.engine.kernels.cuda.e4m3 import as_bytes, narrowed, widened
from tailrace.engine.kernels.cuda.gpu import HOPPER_SHARED_MEMORY, Gpu, await_inputs
from tailrace.engine.kernels.cuda.online_softmax import merge
from tailrace.engine.kernels.plain import PlainMatrix

_BLOCK = tl.constexpr(TOKENS_PER_BLOCK)
_SMALLEST_DOT = 16


def mla(
    queries: Tensor, latents: Tensor, spec: MlaSpec, cache: LatentCache, batch: PagedBatch, gpu: Gpu, is_invariant: bool
) -> Tensor:
    assert isinstance(spec.to_latent, PlainMatrix)
    (num_heads, rank, nope_dim), rotary_dim = spec.to_latent.weight.shape, spec.rotary.shape[1]
    sizes = {"RANK": rank, "ROTARY_DIM": rotary_dim, "PADDED_RANK": _pad(rank), "PADDED_ROTARY": _pad(rotary_dim)}
    where = batch.positions, batch.slots[cache.group]
    _cache_latents[(len(latents),)](
        latents,
        as_bytes(cache.latents),
        *where,
        spec.rotary,
        spec.norm_weight,
        spec.eps,
        spec.cache_scale,
        **sizes,
        launch_pdl=gpu.has_dependent_launch,
    )
    heads = queries.view(len(queries), num_heads, nope_dim + rotary_dim)
    absorbed = _multiply_heads(heads[..., :nope_dim], spec.to_latent, gpu, is_invariant)

    tables, is_decode = batch.block_tables[cache.group], batch.max_query_length == 1 and not is_invariant
    tile = _choose_tile(num_heads if is_decode else None, queries.element_size(), gpu)
    head_tiles = triton.cdiv(num_heads, tile.rows)
    group = triton.cdiv(num_heads, head_tiles)
    num_tiles = len(tables) + (0 if is_decode else len(queries) // (tile.rows // group))
    wanted = 1 if is_invariant else min(2 * gpu.num_multiprocessors // (num_tiles * head_tiles), MAX_SPLITS)
    num_splits = max(min(wanted, triton.cdiv(tables.shape[1] * TOKENS_PER_BLOCK, tile.keys)), 1)
    num_rows, mixed = len(queries) * num_heads, torch.empty_like(absorbed)
    shares = queries.new_empty((num_rows * num_splits if num_splits > 1 else 1, rank), dtype=torch.float32)
    log_totals = shares.new_empty(len(shares))
    _attend_latents[(head_tiles, num_tiles, num_splits)](
        absorbed,
        queries,
        as_bytes(cache.latents),
        mixed,
        shares,
        log_totals,
        spec.rotary,
        batch.positions,
        batch.query_starts,
        batch.context_lengths,
        tables,
        tables.shape[1],
        len(tables),
        spec.scale * spec.cache_scale * math.log2(math.e),
        spec.cache_scale,
        NUM_HEADS=num_heads,
        NOPE_DIM=nope_dim,
        GROUP=group,
        IS_DECODE=is_decode,
        ROWS=tile.rows,
        KEYS=tile.keys,
        **sizes,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.max_registers,
        launch_pdl=gpu.has_dependent_launch,
    )
    if num_splits > 1:
        shape = num_heads, 0, rank, _pad(rank), MAX_SPLITS
        merge[(num_rows,)](
            shares, log_totals, mixed, None, None, num_splits, *shape, launch_pdl=gpu.has_dependent_launch
        )
    return _multiply_heads(mixed, spec.from_latent, gpu, is_invariant).flatten(1)


def _pad(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _SMALLEST_DOT)


def _choose_tile(most_rows: int | None, element_bytes: int, gpu: Gpu) -> Tile:
    """The largest that hold queries of 576 in shared memory, and their sums of 512 in registers."""
    if element_bytes == 4:
        return Tile(16, 16, 8, 1, max_registers=255)
    is_hopper = gpu.shared_memory >= HOPPER_SHARED_MEMORY
    rows = min(_pad(most_rows or 64), 64 if is_hopper else 32)
    keys = 32 if is_hopper and rows < 64 else 16
    return Tile(rows, keys, 8, 3 if is_hopper else 2, max_registers=255)


def _multiply_heads(x: Tensor, stack: Matrix, gpu: Gpu, is_invariant: bool) -> Tensor:
    """From `[tokens, heads, inputs]` to contiguous `[tokens, heads, outputs]`, with a matrix for each head."""
    assert isinstance(stack, PlainMatrix)
    tokens, num_heads, _ = x.shape
    if not is_invariant:
        result = x.new_empty(tokens, num_heads, stack.weight.shape[1])
        torch.bmm(x.transpose(0, 1), stack.weight.mT, out=result.transpose(0, 1))
        return result
    # cuBLAS chooses by the number of rows how to split a sum. So each head poses as an expert that every token chose.
    rows = torch.arange(tokens * num_heads, dtype=torch.int32, device=x.device).view(tokens, num_heads)
    lists = torch.cat([rows.new_full((1, num_heads), tokens), rows]).T.contiguous()
    pairs, tile = (
        matmul.Pairs(rows, lists, range(num_heads)),
        matmul.Tile(64, 16, 64, 3).fitted(x.element_size(), False, gpu),
    )
    splits = min(triton.cdiv(tokens, tile.tokens), gpu.num_multiprocessors)
    products = matmul.multiply_by_expert(x.flatten(0, 1).contiguous(), stack, pairs, None, False, tile, splits)
    return products.view(tokens, num_heads, -1)


@triton.jit
def _rotated(parts, angles, dims, inside, ROTARY_DIM: tl.constexpr):
    """In float32, the `dims` of what `parts` points to, turned by rows of the rotary table."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    own = tl.load(parts + dims, inside, 0).to(tl.float32)
    partners = tl.load(parts + (dims + HALF) % ROTARY_DIM, inside, 0).to(tl.float32)
    cos, sin = tl.load(angles + dims % HALF, inside, 0), tl.load(angles + HALF + dims % HALF, inside, 0)
    return own * cos + partners * tl.where(dims < HALF, -sin, sin)


@triton.jit(do_not_specialize=["positions", "slots"])
def _cache_latents(
    latents,
    cache,
    positions,
    slots,
    rotary,
    gains,
    eps,
    cache_scale,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
):
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    given = latents + token * (RANK + ROTARY_DIM)
    cached = cache + tl.load(slots + token).to(tl.int64) * (RANK + ROTARY_DIM)
    dims, turned = tl.arange(0, PADDED_RANK), tl.arange(0, PADDED_ROTARY)
    latent = tl.load(given + dims, dims < RANK, 0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * tl.load(gains + dims, dims < RANK, 0)
    tl.store(cached + dims, narrowed(latent / cache_scale, cache), dims < RANK)
    angles, is_turned = rotary + tl.load(positions + token).to(tl.int64) * ROTARY_DIM, turned < ROTARY_DIM
    rotated = _rotated(given + RANK, angles, turned, is_turned, ROTARY_DIM)
    tl.store(cached + RANK + turned, narrowed(rotated / cache_scale, cache), is_turned)


# Triton would otherwise compile anew, while requests wait, whenever one of these is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["positions", "query_starts", "lengths", "tables", "table_width", "num_sequences"])
def _attend_latents(
    absorbed,  # [tokens, heads, rank]
    queries,  # only each head's rotated part is read
    cache,
    output,
    shares,  # [tokens, heads, splits, rank]
    log_totals,  # [tokens, heads, splits]: log2 of the sum of a share's weights
    rotary,
    positions,
    query_starts,
    lengths,
    tables,
    table_width,
    num_sequences,
    scale,  # for exp2
    cache_scale,
    NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    GROUP: tl.constexpr,  # the heads of a tile
    IS_DECODE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
):
    await_inputs()
    split, num_splits = tl.program_id(2), tl.num_programs(2)
    if IS_DECODE:
        sequence, first_token = tl.program_id(1), 0
    else:
        sequence, first_token = find_tile(query_starts, num_sequences, ROWS // GROUP)
    start = tl.load(query_starts + sequence)
    num_tokens = tl.load(query_starts + sequence + 1) - start
    num_earlier = tl.load(lengths + sequence) - num_tokens
    end_token = tl.minimum(first_token + ROWS // GROUP, num_tokens)
    if first_token >= end_token:
        return

    tokens = first_token + tl.arange(0, ROWS) // GROUP
    heads = tl.program_id(0) * GROUP + tl.arange(0, ROWS) % GROUP
    rows, is_row = (start + tokens).to(tl.int64) * NUM_HEADS + heads, (tokens < end_token) & (heads < NUM_HEADS)
    dims, turned = tl.arange(0, PADDED_RANK)[None, :], tl.arange(0, PADDED_ROTARY)[None, :]
    inside = is_row[:, None] & (dims < RANK)
    tile = tl.load(absorbed + rows[:, None] * RANK + dims, inside, 0)
    angles = rotary + tl.load(positions + start + tokens, is_row, 0).to(tl.int64)[:, None] * ROTARY_DIM
    parts = queries + rows[:, None] * (NOPE_DIM + ROTARY_DIM) + NOPE_DIM
    turned_tile = _rotated(parts, angles, turned, is_row[:, None] & (turned < ROTARY_DIM), ROTARY_DIM).to(tile.dtype)

    span = tl.cdiv(num_earlier + end_token, num_splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * span, num_earlier + end_token)
    table = tables + sequence.to(tl.int64) * table_width
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see none of the keys so far
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_RANK], tl.float32)
    for first_key in range(split * span, end, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        # The cache past the end may hold NaN, which a weight of 0 would not remove. So a key there repeats the last.
        near = tl.minimum(seen, end - 1)
        slots = tl.load(table + near // _BLOCK).to(tl.int64) * _BLOCK + near % _BLOCK
        cached = cache + slots[:, None] * (RANK + ROTARY_DIM)
        latents = widened(tl.load(cached + dims, dims < RANK, 0), tile.dtype)
        turned_keys = widened(tl.load(cached + RANK + turned, turned < ROTARY_DIM, 0), tile.dtype)
        scores = tl.dot(turned_tile, tl.trans(turned_keys), input_precision="ieee")
        scores = tl.dot(tile, tl.trans(latents), scores, input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= (num_earlier + tokens)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tile.dtype), latents, mixed * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # it is 0 in an empty share, which its peak then rules out
    mixed *= (cache_scale / total)[:, None]
    if num_splits == 1:
        tl.store(output + rows[:, None] * RANK + dims, mixed, inside)
    else:
        tl.store(shares + (rows * num_splits + split)[:, None] * RANK + dims, mixed, inside)
        tl.store(log_totals + rows * num_splits + split, peak + tl.log2(total), is_row)
