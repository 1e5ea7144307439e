"""Sampling in two launches, in which even a single row has the whole GPU.

The first cuts each row into chunks, and sorts those of a row that has top-k, top-p or min-p. Each of the three comes
down to a floor under the logits. The second finds that floor by bisection, with a binary search of every chunk for the
weight above a guess, and so reads next to nothing of the row. It then draws a chunk, and a token in it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs

_CHUNK_BITS = tl.constexpr(10)
_CHUNK = tl.constexpr(2**_CHUNK_BITS.value)
_LARGEST = tl.constexpr(3e38)
_SETTINGS = ["temperatures", "top_ks", "top_ps", "min_ps"]  # slices of one buffer, at any alignment


def sample(logits: Tensor, settings: list[Tensor], uniform: Tensor, gpu: Gpu) -> Tensor:
    """`settings` are temperature, top-k, top-p and min-p, as `Backend.sample` takes them."""
    (rows, size), num_chunks = logits.shape, triton.cdiv(logits.shape[1], _CHUNK.value)
    given = [tensor.contiguous() for tensor in (logits, *settings)]
    # By chunk: its logits, largest first, and the running sum of their weights, where the largest weighs 1. Of a chunk
    # that needs no sorting, only the first logit and the last sum are written.
    ranked, running = (logits.new_empty(rows, num_chunks, _CHUNK.value) for _ in range(2))
    token_ids, early = logits.new_empty(rows, dtype=torch.int64), gpu.has_dependent_launch
    _rank_chunks[(rows, num_chunks)](*given, ranked, running, size, launch_pdl=early)
    _draw[(rows,)](
        *given,
        uniform.contiguous(),
        ranked,
        running,
        token_ids,
        size,
        triton.next_power_of_2(num_chunks),
        launch_pdl=early,
    )
    return token_ids


def log_softmax(logits: Tensor) -> Tensor:
    """Torch's own adds in an order that depends on where in memory a row starts."""
    result = logits.new_empty(logits.shape)
    _log_softmax[(len(logits),)](logits.contiguous(), result, logits.shape[1], TILE=8192, num_warps=16)
    return result


@triton.jit(do_not_specialize=_SETTINGS)
def _rank_chunks(logits, temperatures, top_ks, top_ps, min_ps, ranked, running, size):
    await_inputs()
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = (index * tl.num_programs(1) + chunk) * _CHUNK
    values = _load_chunk(logits + index * size, chunk, size)
    peak, temperature = tl.max(values), tl.load(temperatures + index)
    if _has_floor(index, temperatures, top_ks, top_ps, min_ps):
        values = tl.sort(values, descending=True)
        tl.store(ranked + start + tl.arange(0, _CHUNK), values)
        tl.store(running + start + tl.arange(0, _CHUNK), tl.cumsum(_weigh(values, peak, temperature), 0))
    else:
        tl.store(ranked + start, peak)
        if temperature > 0:
            tl.store(running + start + _CHUNK - 1, tl.sum(_weigh(values, peak, temperature)))


@triton.jit(do_not_specialize=[*_SETTINGS, "uniforms"])
def _draw(
    logits, temperatures, top_ks, top_ps, min_ps, uniforms, ranked, running, token_ids, size, CHUNKS: tl.constexpr
):
    await_inputs()
    index, chunks, num_chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS), tl.cdiv(size, _CHUNK)
    starts, exists = (index * num_chunks + chunks) * _CHUNK, chunks < num_chunks
    row, temperature = logits + index * size, tl.load(temperatures + index)
    peaks = tl.load(ranked + starts, exists, float("-inf"))
    peak = tl.max(peaks)
    if (temperature > 0) & (peak > float("-inf")):
        table = ranked + starts, running + starts, exists, _weigh(peaks, peak, temperature)
        floor = tl.full([], -_LARGEST, tl.float32)  # finite, so that a forbidden token is below it
        counts = tl.where(exists, _CHUNK, 0)
        if _has_floor(index, temperatures, top_ks, top_ps, min_ps):
            top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
            counts = _count_kept(table, floor)
            if top_k > 0:
                floor = _find_floor(table, counts, peak, tl.minimum(tl.sum(counts), top_k), True)
                counts = _count_kept(table, floor)
            if top_p < 1:
                floor = _find_floor(table, counts, peak, tl.sum(_masses(table, counts)) * top_p, False)
            floor = tl.maximum(floor, peak + temperature * tl.log(tl.load(min_ps + index)))
            counts = _count_kept(table, floor)
        masses = _masses(table, counts)
        mark = tl.load(uniforms + index) * tl.sum(masses)
        chunk = _first_past(masses, mark)
        values = _load_chunk(row, chunk, size)
        weights = tl.where(values >= floor, _weigh(values, peak, temperature), 0.0)
        token = chunk * _CHUNK + _first_past(weights, mark - tl.sum(tl.where(chunks < chunk, masses, 0.0)))
    else:
        chunk = tl.argmax(peaks, 0)
        token = chunk * _CHUNK + tl.argmax(_load_chunk(row, chunk, size), 0)
    tl.store(token_ids + index, token)


@triton.jit
def _has_floor(index, temperatures, top_ks, top_ps, min_ps):
    cuts = (tl.load(top_ks + index) > 0) | (tl.load(top_ps + index) < 1) | (tl.load(min_ps + index) > 0)
    return cuts & (tl.load(temperatures + index) > 0)


@triton.jit
def _load_chunk(row, chunk, size):
    """NaN counts as -inf, and inf as a finite number."""
    ids = chunk * _CHUNK + tl.arange(0, _CHUNK)
    values = tl.load(row + ids, ids < size, float("-inf"))
    return tl.where(values >= -_LARGEST, tl.minimum(values, _LARGEST), float("-inf"))


@triton.jit
def _weigh(values, peak, temperature):
    return tl.where(values > float("-inf"), tl.exp((values - peak) / temperature), 0.0)


@triton.jit
def _count_kept(table, floor):
    """For each chunk, how many of its logits are at or above `floor`."""
    ranked, _, exists, _ = table
    counts = tl.zeros(exists.shape, tl.int32)
    for bit in tl.static_range(_CHUNK_BITS + 1):
        more = counts + (_CHUNK >> bit)
        counts = tl.where(tl.load(ranked + more - 1, exists & (more <= _CHUNK), float("-inf")) >= floor, more, counts)
    return counts


@triton.jit
def _masses(table, counts):
    """For each chunk, the weight of its largest logits, where the row's largest weighs 1."""
    _, running, _, peak_weights = table
    return tl.load(running + counts - 1, counts > 0, 0) * peak_weights


@triton.jit
def _find_floor(table, counts, peak, wanted, BY_COUNT: tl.constexpr):
    """The highest floor that keeps the wanted number or mass, of the logits that `counts` keeps.

    Each bound moves on to a logit of the row, so the search ends once it has told two neighbours apart.
    """
    ranked, _, exists, _ = table
    low, high = tl.min(tl.load(ranked + counts - 1, counts > 0, float("inf"))), peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        kept = _count_kept(table, tl.where(middle > low, middle, high))
        if tl.sum(kept if BY_COUNT else _masses(table, kept)) >= wanted:
            low = tl.min(tl.load(ranked + kept - 1, kept > 0, float("inf")))
        else:
            high = tl.max(tl.load(ranked + kept, exists & (kept < _CHUNK), float("-inf")))
    return low


@triton.jit
def _first_past(weights, mark):
    """Where the running sum passes `mark`: a place with some weight, however the sums round."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > mark), places, last))


@triton.jit
def _log_softmax(logits, result, size, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * size
    peaks = tl.full([TILE], -_LARGEST, tl.float32)
    totals = tl.zeros([TILE], tl.float32)
    for start in range(0, size, TILE):
        ids = start + tl.arange(0, TILE)
        values = tl.load(logits + row + ids, ids < size, float("-inf"))
        new_peaks = tl.maximum(peaks, values)
        peaks, totals = new_peaks, totals * tl.exp(peaks - new_peaks) + tl.exp(values - new_peaks)
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - peak)))
    for start in range(0, size, TILE):
        ids = start + tl.arange(0, TILE)
        tl.store(result + row + ids, tl.load(logits + row + ids, ids < size) - peak - log_total, ids < size)
