"""One tiled product, dense or by expert, whose result for a row does not depend on the other rows or on the tile.

A program never shares a sum with another, and runs through the inputs in order, so every tile feeds the tensor cores
the same terms in the same order. The weights are the left operand, so a handful of tokens still fills Hopper's 64-row
instruction. Quantized weights may give that up for speed, in two ways: `Tile.splits`, and activations in FP8.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.cuda.activation import activate, activated, gated
from tailrace.engine.kernels.cuda.dequantize import Format, add_step
from tailrace.engine.kernels.cuda.e4m3 import as_bytes
from tailrace.engine.kernels.cuda.fp8_products import multiply_by_library, quantize_by_step, takes_fp8_inputs
from tailrace.engine.kernels.cuda.gpu import HOPPER_SHARED_MEMORY, Gpu
from tailrace.engine.kernels.cuda.weights import STEP
from tailrace.engine.kernels.plain import PlainMatrix, QuantizedMatrix
from tailrace.engine.kernels.quantized import Weight4


class Tile(NamedTuple):
    """The shape of the block that one Triton program computes, and its launch options."""

    outputs: int
    tokens: int
    inputs: int
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share the inputs of a dense product, each with a row of the result for each token
    rounds_inputs: bool = False  # to FP8, if the weights are FP8 too

    def fitted(self, element_bytes: int, is_gated: bool, gpu: Gpu) -> "Tile":
        """The tiles were chosen on an H200, for 16 bits. Older GPUs, and float32, need more registers for each."""
        tile = self if element_bytes == 2 else Tile(32, 16, 32, 2)
        if gpu.shared_memory < HOPPER_SHARED_MEMORY:
            tile = tile._replace(tokens=min(tile.tokens, 64 if is_gated else 128))
        stage_bytes = ((1 + is_gated) * tile.outputs + tile.tokens) * tile.inputs * element_bytes
        return tile._replace(stages=min(tile.stages, gpu.shared_memory // stage_bytes))

    def fitted_to_codes(self, element_bytes: int, is_gated: bool, gpu: Gpu, is_batch_invariant: bool) -> "Tile":
        """For quantized weights, whose widened copy takes registers too."""
        tokens = 16 if element_bytes == 4 else min(self.tokens, 32 if is_gated else 64)
        is_fp8 = gpu.has_fp8 and element_bytes == 2 and not is_batch_invariant
        outputs, warps = (32, 8) if element_bytes == 4 else (64, 4)
        return Tile(outputs, tokens, STEP, 3, warps, self.splits, is_fp8)


class Pairs(NamedTuple):
    """Which expert multiplies which row. A pair is one token at one of its experts, and has a row of the result."""

    chosen: Tensor  # [tokens, top_k]
    lists: Tensor | None  # [own experts, 1 + tokens]: how many pairs each has, then those; None: programs by pair
    own: range  # the experts that this rank holds


def multiply(
    x: Tensor, matrix: PlainMatrix, dtype: torch.dtype, activation: Activation | None, is_gated: bool, gpu: Gpu
) -> Tensor:
    outputs = len(matrix.weight) // (1 + is_gated)
    if len(x) <= 16:
        tile = Tile(32, 16, 256, 5) if outputs <= 4096 and not is_gated else Tile(64, 16, 128, 5)
    elif len(x) <= 64:
        tile = Tile(64, 64, 128, 5)
    elif len(x) <= 256:
        tile = Tile(64, 128, 64, 4)
    else:
        tile = Tile(128, 128, 64, 4, 8) if is_gated else Tile(128, 256, 64, 3, 8)
    tile = tile.fitted(x.element_size(), is_gated, gpu)
    result = x.new_empty(len(x), outputs, dtype=dtype)
    _launch((triton.cdiv(len(x), tile.tokens), 1), x.contiguous(), matrix, result, None, activation, is_gated, tile)
    return result


def multiply_quantized(
    x: Tensor,
    matrix: QuantizedMatrix,
    dtype: torch.dtype,
    activation: Activation | None,
    is_gated: bool,
    gpu: Gpu,
    is_batch_invariant: bool,
) -> Tensor:
    """By what was fastest on an H200: few tokens split the inputs four ways, and many go to cuBLAS if it has FP8."""
    weight = matrix.weight.rows
    if matrix.library_scales is not None and len(x) > 16 and dtype == x.dtype and not is_batch_invariant:
        product = multiply_by_library(x, weight.codes, matrix.library_scales)
        product = product if matrix.bias is None else product.add_(matrix.bias)
        return activate(product, activation, is_gated, gpu) if activation else product
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    splits = 4 if len(x) <= 64 and weight.columns >= 8 * STEP and not is_batch_invariant else 1
    tile = Tile(64, 16 if len(x) <= 16 else 64, STEP, 3, splits=splits)
    tile = tile.fitted_to_codes(x.element_size(), is_gated and splits == 1, gpu, is_batch_invariant)
    grid = triton.cdiv(len(x), tile.tokens), splits
    if splits == 1:
        result = x.new_empty(len(x), len(weight) // (1 + is_gated), dtype=dtype)
        _launch(grid, x, matrix, result, None, activation, is_gated, tile)
        return result
    parts = x.new_empty(len(x), splits, len(weight), dtype=torch.float32)
    _launch(grid, x, matrix, parts, None, None, False, tile)
    return activate(parts, activation, is_gated, gpu, dtype)


def multiply_by_expert(
    x: Tensor,
    stack: PlainMatrix | QuantizedMatrix,
    pairs: Pairs,
    activation: Activation | None,
    is_gated: bool,
    tile: Tile,
    splits: int,
) -> Tensor:
    """`x` has a row for each token or for each pair. `splits` programs share an expert's pairs."""
    result = x.new_empty(pairs.chosen.numel(), len(stack.weight[0]) // (1 + is_gated))
    groups = len(result) if pairs.lists is None else len(pairs.own)
    _launch((splits, groups), x, stack, result, pairs, activation, is_gated, tile)
    return result


def _launch(
    grid: tuple[int, int],
    x: Tensor,
    matrix: PlainMatrix | QuantizedMatrix,
    result: Tensor,
    pairs: Pairs | None,
    activation: Activation | None,
    is_gated: bool,
    tile: Tile,
) -> None:
    chosen, lists, own = pairs or (None, None, range(1))
    inputs, outputs = x.shape[1], result.shape[-1]
    quantized: dict[str, object] = {}
    if isinstance(matrix, PlainMatrix):
        weights = matrix.weight
    else:
        rows = matrix.weight.rows
        weights = as_bytes(rows.codes)
        quantized = {"FORMAT": Format.of(rows), "scales": rows.scales, "height": len(rows), "depth": rows.columns}
        if isinstance(rows, Weight4):
            quantized |= {"zeros": rows.zeros, "output_scales": rows.output_scales}
        if pairs:  # a dense product's inputs are in order already
            quantized["orders"] = matrix.weight.orders
        if tile.rounds_inputs and takes_fp8_inputs(rows):
            x, quantized["x_scales"] = quantize_by_step(x)
    _multiply[(grid[0], triton.cdiv(outputs, tile.outputs), grid[1])](
        as_bytes(x),
        weights,
        matrix.bias,
        result,
        chosen,
        lists,
        len(x if chosen is None else chosen),
        inputs,
        outputs,
        own.start,
        len(own),
        PAIRS_PER_ROW=len(result) // len(x),
        ACTIVATION=activation,
        IS_GATED=is_gated,
        IS_RAGGED=inputs % tile.inputs != 0,
        OUTPUTS=tile.outputs,
        TOKENS=tile.tokens,
        INPUTS=tile.inputs,
        SPLITS=tile.splits,
        **quantized,
        num_stages=tile.stages,
        num_warps=tile.warps,
        enable_fp_fusion=x.element_size() == 4,  # or the tile could decide which of an activation's terms are fused
    )


@triton.jit(do_not_specialize=["tokens", "first_expert", "num_experts"])
def _multiply(
    x,
    weights,
    bias,
    result,
    chosen,
    lists,
    tokens,
    inputs,
    outputs,
    first_expert,
    num_experts,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    IS_RAGGED: tl.constexpr,  # the last step has fewer inputs
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    FORMAT: tl.constexpr = None,  # the rest are for quantized weights
    scales=None,
    zeros=None,
    output_scales=None,
    orders=None,
    x_scales=None,
    height=None,
    depth=None,
):
    group, split = tl.program_id(2).to(tl.int64), 0
    if SPLITS > 1:
        expert, count, split = 0 * group, tokens, tl.program_id(2)
    elif chosen is None:
        expert, count = group, tokens
    elif lists is None:
        expert = tl.load(chosen + group).to(tl.int64) - first_expert
        count = ((expert >= 0) & (expert < num_experts)).to(tl.int32)
    else:
        expert, count = group, tl.load(lists + group * (1 + tokens))
    own = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Past the last output or pair, a tile repeats that one and stores nothing. So its loads need no mask.
    weight_rows = expert * (1 + IS_GATED) * outputs + tl.minimum(own, outputs - 1)
    for first in range(tl.program_id(0) * TOKENS, count, tl.num_programs(0) * TOKENS):
        places = first + tl.arange(0, TOKENS)
        if chosen is None:
            pairs = tl.minimum(places, count - 1).to(tl.int64)
        elif lists is None:
            pairs = group + 0 * places
        else:
            pairs = tl.load(lists + group * (1 + tokens) + 1 + tl.minimum(places, count - 1)).to(tl.int64)
        sums = tl.zeros([OUTPUTS, TOKENS], tl.float32)
        ups = tl.zeros([OUTPUTS, TOKENS], tl.float32)
        if FORMAT is None:
            for step in range(tl.cdiv(inputs, INPUTS)):
                columns = step * INPUTS + tl.arange(0, INPUTS)
                given = _load(x, (pairs // PAIRS_PER_ROW)[None, :], columns[:, None], inputs, IS_RAGGED)
                tile = _load(weights, weight_rows[:, None], columns[None, :], inputs, IS_RAGGED)
                sums = tl.dot(tile, given, sums, input_precision="ieee")
                if IS_GATED:
                    tile = _load(weights, (weight_rows + outputs)[:, None], columns[None, :], inputs, IS_RAGGED)
                    ups = tl.dot(tile, given, ups, input_precision="ieee")
        else:
            activations = x, x_scales, orders, expert, pairs // PAIRS_PER_ROW, inputs
            steps = tl.cdiv(depth, INPUTS)
            for step in range(split * steps // SPLITS, (split + 1) * steps // SPLITS):
                stored = weights, scales, zeros, height, depth
                sums = add_step(sums, activations, stored, weight_rows, step, FORMAT)
                if IS_GATED:
                    ups = add_step(ups, activations, stored, weight_rows + outputs, step, FORMAT)
            if output_scales is not None:
                sums *= tl.load(output_scales + weight_rows)[:, None]
                if IS_GATED:
                    ups *= tl.load(output_scales + weight_rows + outputs)[:, None]
        if bias is not None:
            sums += tl.load(bias + weight_rows, split == 0, 0).to(tl.float32)[:, None]
            if IS_GATED:
                ups += tl.load(bias + weight_rows + outputs).to(tl.float32)[:, None]
        if IS_GATED:
            sums = gated(sums, ups, ACTIVATION)
        elif ACTIVATION is not None:
            sums = activated(sums, ACTIVATION)
        inside = (places < count)[None, :] & (own < outputs)[:, None]
        tl.store(result + ((pairs * SPLITS + split) * outputs)[None, :] + own[:, None], sums, inside)


@triton.jit
def _load(matrix, rows, columns, width, IS_RAGGED: tl.constexpr):
    pointers = matrix + rows * width + columns
    return tl.load(pointers, columns < width, 0) if IS_RAGGED else tl.load(pointers)
