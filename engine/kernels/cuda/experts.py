"""Routing and experts that never wait for the host, so that graphs capture them.

A pair is one token at one of its experts. Each expert lists its pairs, two products run over all pairs at once, and
each token adds up its own. Of a pair whose expert is on another rank, nothing is written or read.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.cuda.gpu import Gpu
from tailrace.engine.kernels.cuda.matmul import Pairs, Tile, multiply_by_expert
from tailrace.engine.kernels.experts import PlainExperts, Routing
from tailrace.engine.kernels.plain import PlainMatrix, QuantizedMatrix


def choose_experts(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, num_experts = logits.shape
    chosen, weights = (
        logits.new_empty(tokens, routing.top_k, dtype=torch.int32),
        logits.new_empty(tokens, routing.top_k),
    )
    padded = triton.next_power_of_2(num_experts)
    _route[(tokens,)](
        logits,
        routing.correction_bias,
        routing.expert_scales,
        chosen,
        weights,
        float(routing.scale),
        EXPERTS=num_experts,
        TOP_K=routing.top_k,
        IS_SOFTMAX=routing.scoring == "softmax",
        RENORMALIZES=routing.renormalize,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        PADDED_EXPERTS=padded,
        PADDED_K=triton.next_power_of_2(routing.top_k),
        PADDED_GROUPS=triton.next_power_of_2(routing.num_groups),
        num_warps=min(max(padded // 128, 1), 8),
    )
    return chosen, weights


def mix_experts(
    x: Tensor,
    experts: PlainExperts,
    chosen: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    shared_gate: Tensor | None,
    gpu: Gpu,
    is_batch_invariant: bool,
) -> Tensor:
    spec, (tokens, top_k) = experts.spec, chosen.shape
    own, lists = spec.own, None
    if tokens > 2:  # fewer seldom share an expert, so each pair gets programs of its own, and a launch is saved
        lists = chosen.new_empty(len(own), 1 + tokens)
        _list_pairs[(len(own),)](chosen, lists, tokens, own.start, top_k, TILE=1024)
    tile, splits = _choose_tile(tokens, tokens * top_k / (len(own) + spec.num_elsewhere))
    if isinstance(experts.up, Tensor):
        tile = tile.fitted(x.element_size(), spec.is_gated, gpu)
    else:
        tile = tile.fitted_to_codes(x.element_size(), spec.is_gated, gpu, is_batch_invariant)
    up, down = (
        PlainMatrix(stack, bias) if isinstance(stack, Tensor) else QuantizedMatrix(stack, bias)
        for stack, bias in ((experts.up, experts.up_bias), (experts.down, experts.down_bias))
    )
    pairs = Pairs(chosen, lists, own)
    inner = multiply_by_expert(x, up, pairs, spec.activation, spec.is_gated, tile, splits)
    outer = multiply_by_expert(inner, down, pairs, None, False, tile, splits)
    result = torch.empty_like(x)
    _add_pairs[(tokens, triton.cdiv(x.shape[1], 512))](
        outer, chosen, weights, shared, shared_gate, result, x.shape[1], own.start, own.stop, top_k, TILE=512
    )
    return result


def _choose_tile(tokens: int, pairs_per_expert: float) -> tuple[Tile, int]:
    """The fastest on an H200, and the number of programs that share an expert's pairs."""
    if tokens <= 2 or pairs_per_expert <= 8:
        return Tile(64, 16, 128, 5 if tokens <= 2 else 3), 1
    return (Tile(64, 32, 64, 3), 1) if pairs_per_expert <= 32 else (Tile(128, 128, 64, 4, 8), 4)


@triton.jit
def _route(
    logits,
    correction_bias,
    expert_scales,
    chosen,
    weights,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SOFTMAX: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
):
    token, ids, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_K)
    merits = tl.load(logits + token * EXPERTS + ids, ids < EXPERTS, float("-inf"))
    if IS_SOFTMAX:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
    if correction_bias is not None:
        merits = scores + tl.load(correction_bias + ids, ids < EXPERTS, 0)
    elif TOP_GROUPS < GROUPS:
        merits = scores
    # Even a row of NaN, as padding may be, must choose distinct experts: an expert's list has one place a token.
    merits = tl.where(ids < EXPERTS, tl.where(merits > -1e38, merits, -1e38), float("-inf"))
    if TOP_GROUPS < GROUPS:
        merits = _keep_best_groups(merits, ids, EXPERTS // GROUPS, TOP_GROUPS, PADDED_GROUPS)

    winners = tl.full([PADDED_K], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        winner = tl.argmax(merits, 0)
        winners = tl.where(ranks == rank, winner, winners)
        merits = tl.where(ids == winner, float("-inf"), merits)
    shares = tl.sum(tl.where(winners[:, None] == ids[None, :], scores[None, :], 0.0), 1)
    shares += 0 * tl.sum(scores)  # a damaged expert's NaN is never chosen, so it has to reach the result this way
    if RENORMALIZES:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + winners, ranks < TOP_K, 0)
    tl.store(chosen + token * TOP_K + ranks, winners, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, shares * scale, ranks < TOP_K)


@triton.jit
def _keep_best_groups(merits, ids, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr):
    groups = tl.arange(0, PADDED_GROUPS)
    members = tl.where(groups[:, None] == ids[None, :] // SIZE, merits[None, :], float("-inf"))
    best, best_ids = tl.max(members, 1, return_indices=True)
    worths = best + tl.max(tl.where(ids[None, :] == best_ids[:, None], float("-inf"), members), 1)
    kept = tl.full(merits.shape, float("-inf"), tl.float32)
    for _ in tl.static_range(TOP_GROUPS):
        winner = tl.argmax(worths, 0)
        kept = tl.where(ids // SIZE == winner, merits, kept)
        worths = tl.where(groups == winner, float("-inf"), worths)
    return kept


@triton.jit(do_not_specialize=["tokens", "first_expert"])
def _list_pairs(chosen, lists, tokens, first_expert, TOP_K: tl.constexpr, TILE: tl.constexpr):
    row, found = lists + tl.program_id(0) * (1 + tokens), 0
    for start in range(0, tokens * TOP_K, TILE):
        pairs = start + tl.arange(0, TILE)
        is_ours = tl.load(chosen + pairs, pairs < tokens * TOP_K, -1) == first_expert + tl.program_id(0)
        tl.store(row + found + tl.cumsum(is_ours.to(tl.int32), 0), pairs, is_ours)
        found += tl.sum(is_ours.to(tl.int32))
    tl.store(row, found)


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _add_pairs(
    parts,
    chosen,
    weights,
    shared,
    shared_gate,
    result,
    width,
    first_expert,
    end_expert,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(chosen + pair)
        part = tl.load(parts + pair * width + columns, inside & (expert >= first_expert) & (expert < end_expert), 0)
        total += part.to(tl.float32) * tl.load(weights + pair)
    if shared is not None:
        gate = 1.0 if shared_gate is None else tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
        total += tl.load(shared + token * width + columns, inside, 0).to(tl.float32) * gate
    tl.store(result + token * width + columns, total, inside)
