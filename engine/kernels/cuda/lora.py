"""LoRA in two launches, whose grids depend on the number of tokens alone, so that a graph serves any mix of adapters.

Tokens are not sorted: a program takes a tile of them as they come, and goes through the slots that occur in it. There
is one size of tile, and the inputs are split by their number alone, so a token's bits do not depend on the batch.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.cuda.activation import activate
from tailrace.engine.kernels.cuda.gpu import Gpu, await_inputs
from tailrace.engine.kernels.lora import RANK_TILE, LoraStack, PlainLora

_TOKENS = tl.constexpr(16)
_RANKS = tl.constexpr(RANK_TILE)
_INPUTS = tl.constexpr(128)
_OUTPUTS = tl.constexpr(128)
# A decode has too few tiles to fill a GPU, so programs also share out the inputs, and the slots of a tile.
_MAX_SPLITS, _MIN_SPLIT_INPUTS = 8, 512
_MAX_LANES, _MAX_DECODE_TOKENS = 8, 256


@dataclass
class CudaLora(PlainLora):
    """The Triton twin of `PlainLora`."""

    gpu: Gpu

    def add_lora(self, product: Tensor, x: Tensor, stack: LoraStack, token_slots: Tensor) -> Tensor:
        (tokens, inputs), (num_slots, num_parts, max_rank, _) = x.shape, stack.a.shape
        assert product.shape == (tokens, stack.b.shape[1]) and product.is_contiguous() and len(token_slots) >= tokens
        splits = min(_MAX_SPLITS, triton.cdiv(inputs, _MIN_SPLIT_INPUTS))
        lanes = min(num_slots, _MAX_LANES if tokens <= _MAX_DECODE_TOKENS else 1)
        tiles = triton.cdiv(tokens, _TOKENS.value)
        shrunk = x.new_empty(tokens, num_parts, splits, max_rank, dtype=torch.float32)
        shared = shrunk, token_slots, stack.ranks, tokens, num_slots, num_parts, max_rank
        _shrink[(tiles, splits, num_parts * lanes)](
            x.contiguous(), stack.a, inputs, *shared, launch_pdl=self.gpu.has_dependent_launch
        )
        _expand[(tiles, triton.cdiv(max(stack.widths), _OUTPUTS.value), num_parts * lanes)](
            product, stack.b, stack.bounds, *shared, SPLITS=splits, launch_pdl=self.gpu.has_dependent_launch
        )
        return product

    def activate(self, product: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        return activate(product, activation, is_gated, self.gpu)


@triton.jit(do_not_specialize=["tokens", "num_slots", "num_parts"])
def _shrink(x, a, inputs, shrunk, token_slots, ranks, tokens, num_slots, num_parts, max_rank):
    """Each token's product by its A, over one split of the inputs."""
    await_inputs()
    rows = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)
    slots = tl.load(token_slots + rows, rows < tokens, -1)
    split, splits, part = tl.program_id(1), tl.num_programs(1), tl.program_id(2) % num_parts
    for slot in range(tl.program_id(2) // num_parts, num_slots, tl.num_programs(2) // num_parts):
        is_own = slots == slot
        for first in range(0, _rank(ranks, slot, part, num_parts, is_own), _RANKS):
            own_ranks = first + tl.arange(0, _RANKS)
            a_rows = a + ((slot * num_parts + part).to(tl.int64) * max_rank + own_ranks) * inputs
            sums = tl.zeros([_TOKENS, _RANKS], tl.float32)
            for start in range(split * _INPUTS, inputs, splits * _INPUTS):
                columns = start + tl.arange(0, _INPUTS)
                inside = columns < inputs
                given = tl.load(x + rows[:, None] * inputs + columns[None, :], is_own[:, None] & inside[None, :], 0)
                weights = tl.load(a_rows[None, :] + columns[:, None], inside[:, None], 0)
                sums = tl.dot(given, weights, sums, input_precision="ieee")
            targets = shrunk + ((rows * num_parts + part) * splits + split) * max_rank
            tl.store(targets[:, None] + own_ranks[None, :], sums, is_own[:, None])


@triton.jit(do_not_specialize=["tokens", "num_slots", "num_parts"])
def _expand(
    product, b, bounds, shrunk, token_slots, ranks, tokens, num_slots, num_parts, max_rank, SPLITS: tl.constexpr
):
    """Adds up the splits in order, multiplies by B, and adds that to one tile of a part's outputs."""
    await_inputs()
    rows = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)
    part = tl.program_id(2) % num_parts
    start, stop = tl.load(bounds + part) + tl.program_id(1) * _OUTPUTS, tl.load(bounds + part + 1)
    slots = tl.load(token_slots + rows, (rows < tokens) & (start < stop), -1)
    columns, outputs = start + tl.arange(0, _OUTPUTS), tl.load(bounds + num_parts)
    for slot in range(tl.program_id(2) // num_parts, num_slots, tl.num_programs(2) // num_parts):
        is_own = slots == slot
        rank = _rank(ranks, slot, part, num_parts, is_own)
        if rank > 0:
            b_rows = b + (outputs.to(tl.int64) * slot + columns) * max_rank
            sums = tl.zeros([_TOKENS, _OUTPUTS], tl.float32)
            for first in range(0, rank, _RANKS):
                own_ranks = first + tl.arange(0, _RANKS)
                sources = (shrunk + (rows * num_parts + part) * SPLITS * max_rank)[:, None] + own_ranks[None, :]
                low = tl.zeros([_TOKENS, _RANKS], tl.float32)
                for split in tl.static_range(SPLITS):
                    low += tl.load(sources + split * max_rank, is_own[:, None], 0)
                weights = tl.load(b_rows[None, :] + own_ranks[:, None], (columns < stop)[None, :], 0)
                sums = tl.dot(low.to(weights.dtype), weights, sums, input_precision="ieee")
            targets = product + rows[:, None] * outputs + columns[None, :]
            inside = is_own[:, None] & (columns < stop)[None, :]
            tl.store(targets, tl.load(targets, inside, 0).to(tl.float32) + sums, inside)


@triton.jit
def _rank(ranks, slot, part, num_parts, is_own):
    """0 if no token of the tile has this slot."""
    return tl.load(ranks + slot * num_parts + part) * tl.max(is_own.to(tl.int32))
