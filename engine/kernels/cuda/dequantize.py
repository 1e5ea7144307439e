"""One step of the tile over quantized weights, which are widened in registers and never in memory."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tailrace.engine.kernels.cuda.e4m3 import as_operand, widened
from tailrace.engine.kernels.cuda.weights import STEP, WORDS
from tailrace.engine.kernels.quantized import E2M1, QuantizedWeight, Weight4

_STEP, _WORDS = tl.constexpr(STEP), tl.constexpr(WORDS)


class Format(NamedTuple):
    """What a product is compiled for."""

    bits: int
    is_e2m1: bool
    group_size: int  # if there is one group, a multiple of a step that is longer than any row
    span: int  # the columns of a step that always share a scale
    is_ragged: bool  # the last step has fewer columns

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Format":
        group_size = weight.group_size if weight.group_size < weight.columns else 1 << 30
        bits, is_e2m1 = (4, weight.table == E2M1) if isinstance(weight, Weight4) else (8, False)
        return cls(bits, is_e2m1, group_size, math.gcd(group_size, STEP), weight.columns % STEP != 0)


@triton.jit
def add_step(sums, activations, weights, own, step, FORMAT: tl.constexpr):
    """`sums` plus the product of the weight's rows `own`, over one step's columns."""
    if FORMAT.bits == 4:
        sums = _add_nibbles(sums, activations, weights, own, step, FORMAT)
    else:
        sums = _add_bytes(sums, activations, weights, own, step, FORMAT)
    return sums


@triton.jit
def _add_bytes(sums, activations, weights, own, step, FORMAT: tl.constexpr):
    codes, scales, _, height, depth = weights
    x_scales = activations[1]
    for part in tl.static_range(_STEP // FORMAT.span):
        first = step * _STEP + part * FORMAT.span
        columns = first + tl.arange(0, FORMAT.span)
        given = _load_inputs(activations, columns, depth, FORMAT)
        pointers = codes + own[:, None] * depth + columns[None, :]
        tile = tl.load(pointers, columns[None, :] < depth, 0) if FORMAT.is_ragged else tl.load(pointers)
        scale = _of_group(scales, own, first, height, depth, FORMAT)
        if x_scales is None:
            sums += tl.dot(widened(tile, given.dtype), given, input_precision="ieee") * scale
        else:
            both = scale * tl.load(x_scales + activations[4] * tl.cdiv(depth, _STEP) + step)[None, :]
            sums += tl.dot(as_operand(tile), as_operand(given)) * both
    return sums


@triton.jit
def _add_nibbles(sums, activations, weights, own, step, FORMAT: tl.constexpr):
    codes, scales, zeros, height, depth = weights
    places = tl.arange(0, _WORDS)
    words = tl.load(codes + (tl.cast(step, tl.int64) * height + own)[:, None] * _WORDS + places[None, :])
    for nibble in tl.static_range(4):
        first = step * _STEP + nibble * _WORDS
        given = _load_inputs(activations, first + places, depth, FORMAT)
        tile = (words >> 4 * nibble) & 15
        if FORMAT.is_e2m1:
            # With its sign and its other bits moved to where float16 has them, a code is 2^14 times too small.
            bits = ((tile & 8) << 12 | (tile & 7) << 9).to(tl.int16)
            values = (bits.to(tl.float16, bitcast=True) * 16384).to(given.dtype)
        elif zeros is None:
            values = _raised(tile, given.dtype) - _raised(tl.full([1, 1], 8, tl.int16), given.dtype)
        else:
            zero = _of_words(zeros, own, first, height, depth, FORMAT)
            values = _raised(tile, given.dtype) - _raised(zero.to(tl.int16), given.dtype)
        scale = _of_words(scales, own, first, height, depth, FORMAT).to(given.dtype)
        sums = tl.dot(values * scale, given, sums, input_precision="ieee")
    return sums


@triton.jit
def _raised(nibbles, DTYPE: tl.constexpr):
    """Plus a constant: 128 in bfloat16 and 1,024 in float16, where setting a few bits then does for a conversion."""
    if tl.float32 == DTYPE:
        result = nibbles.to(DTYPE)
    else:
        result = (nibbles | (0x4300 if tl.bfloat16 == DTYPE else 0x6400)).to(tl.int16).to(DTYPE, bitcast=True)
    return result


@triton.jit
def _load_inputs(activations, columns, depth, FORMAT: tl.constexpr):
    """`[columns, tokens]`, with zeros past the weight's last column."""
    x, _, orders, expert, rows, inputs = activations
    inside = columns < depth
    if orders is not None:
        columns = tl.load(orders + expert * depth + columns, inside, 0)
    pointers = x + rows[None, :] * inputs + columns[:, None]
    return tl.load(pointers, inside[:, None], 0) if FORMAT.is_ragged else tl.load(pointers)


@triton.jit
def _of_group(table, own, column, height, depth, FORMAT: tl.constexpr):
    group = tl.minimum(column, depth - 1) // FORMAT.group_size
    return tl.load(table + tl.cast(group, tl.int64) * height + own)[:, None]


@triton.jit
def _of_words(table, own, first, height, depth, FORMAT: tl.constexpr):
    """For each of the `WORDS` columns from `first`, which lie in two groups at most."""
    entries = _of_group(table, own, first, height, depth, FORMAT)
    if FORMAT.span < _WORDS:
        later = _of_group(table, own, first + FORMAT.span, height, depth, FORMAT)
        entries = tl.where(tl.arange(0, _WORDS)[None, :] < FORMAT.span, entries, later)
    return entries
