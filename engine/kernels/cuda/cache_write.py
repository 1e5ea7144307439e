"""One launch norms and rotates a step's queries and keys, and caches its keys and values, before any token attends."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, AttentionSpec, PagedBatch
from tailrace.engine.kernels.cuda.e4m3 import as_bytes, narrowed
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs
from tailrace.engine.kernels.plain import PlainCache


def rotate_and_cache(qkv: Tensor, spec: AttentionSpec, cache: PlainCache, batch: PagedBatch, gpu: Gpu) -> Tensor:
    """Returns the queries. They are a copy, as a thread that rotated in place could overwrite what another needs."""
    queries = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
    padded_dim, norm = triton.next_power_of_2(spec.head_dim), spec.head_norm
    heads_per_program, num_kv_heads = max(1024 // padded_dim, 1), spec.num_kv_heads * spec.writes_cache
    _rotate_and_cache[(len(qkv), triton.cdiv(spec.num_heads + 2 * num_kv_heads, heads_per_program))](
        qkv,
        queries,
        as_bytes(cache.keys),
        as_bytes(cache.values),
        spec.cache_scales,
        batch.positions,
        batch.slots[cache.group],
        spec.rotary,
        spec.query_scales,
        norm.query_weight if norm else None,
        norm.key_weight if norm else None,
        float(norm.eps if norm else 0),
        NUM_HEADS=spec.num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=spec.head_dim,
        HALF_ROTARY=0 if spec.rotary is None else spec.rotary.shape[1] // 2,
        HAS_GATE=spec.has_gate,
        NORMS_VALUES=bool(norm and norm.norms_values),
        BLOCK=TOKENS_PER_BLOCK,
        HEADS=heads_per_program,
        PADDED_DIM=padded_dim,
        launch_pdl=gpu.has_dependent_launch,
    )
    return queries


@triton.jit(do_not_specialize=["positions", "slots"])
def _rotate_and_cache(
    qkv,
    queries,
    keys,
    values,
    cache_scales,
    positions,
    slots,
    rotary,
    query_scales,
    query_gains,
    key_gains,
    eps,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,  # 0 in a layer that caches nothing
    HEAD_DIM: tl.constexpr,
    HALF_ROTARY: tl.constexpr,
    HAS_GATE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]  # numbered through queries, keys and values
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    inside = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (dims < HEAD_DIM)

    if HAS_GATE:
        rows = qkv + (token * 2 * (NUM_HEADS + NUM_KV_HEADS) + heads + tl.minimum(heads, NUM_HEADS)) * HEAD_DIM
    else:
        rows = qkv + (token * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads) * HEAD_DIM
    given = tl.load(rows + dims, inside, 0).to(tl.float32)
    turned = given
    if query_gains is not None:
        shrink = tl.rsqrt(tl.sum(given * given, 1)[:, None] / HEAD_DIM + eps)
        turned = given * (shrink * _gains(query_gains, key_gains, is_query, dims, dims < HEAD_DIM))
        if NORMS_VALUES:
            given = given * shrink
    if rotary is not None:
        turns = dims < 2 * HALF_ROTARY
        partner_dims = (dims + HALF_ROTARY) % (2 * HALF_ROTARY)
        partners = tl.load(rows + partner_dims, inside & turns, 0).to(tl.float32)
        if query_gains is not None:
            partners *= shrink * _gains(query_gains, key_gains, is_query, partner_dims, turns)
        angles = rotary + position * (2 * HALF_ROTARY) + dims % HALF_ROTARY
        cos = tl.load(angles, turns, 1)
        sin = tl.load(angles + HALF_ROTARY, turns, 0)
        turned = turned * cos + partners * tl.where(dims < HALF_ROTARY, -sin, sin)

    scaled = turned if query_scales is None else turned * tl.load(query_scales + position)
    tl.store(queries + (token * NUM_HEADS + heads) * HEAD_DIM + dims, scaled, inside & is_query)
    if NUM_KV_HEADS > 0:
        kv_heads = heads - tl.where(is_value, NUM_HEADS + NUM_KV_HEADS, NUM_HEADS)
        cached = ((slot // BLOCK * NUM_KV_HEADS + kv_heads) * BLOCK + slot % BLOCK) * HEAD_DIM + dims
        if cache_scales is not None:
            is_cached = ~is_query & (kv_heads < NUM_KV_HEADS)
            scale = tl.load(cache_scales + 2 * kv_heads + is_value.to(tl.int32), is_cached, 1)
            turned, given = turned / scale, given / scale
        tl.store(keys + cached, narrowed(turned, keys), inside & ~is_query & ~is_value)
        tl.store(values + cached, narrowed(given, values), inside & is_value)


@triton.jit
def _gains(query_gains, key_gains, is_query, dims, inside):
    return tl.where(is_query, tl.load(query_gains + dims, inside, 0), tl.load(key_gains + dims, inside, 0))
