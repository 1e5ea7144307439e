"""From rows to the tensors of a forward pass."""

from array import array
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import Staging, upload
from tailrace.engine.executor.sequence import Row
from tailrace.engine.kernels import TOKENS_PER_BLOCK, PagedBatch


@dataclass(frozen=True, slots=True)
class Inputs:
    token_ids: Tensor
    batch: PagedBatch


def build_inputs(rows: list[Row], staging: Staging, last_drawn: Tensor | None = None) -> Inputs:
    columns = [array("i") for _ in range(6)]
    token_ids, positions, slots, starts, context_lengths, tables = columns
    width, longest = max(len(row.sequence.blocks) for row in rows), 0
    starts.append(0)
    for row in rows:
        length, blocks = row.length, row.sequence.blocks
        token_ids.fromlist(row.token_ids + row.drafts)
        positions.extend(range(row.start, row.start + length))
        slots.fromlist(slots_of(row))
        starts.append(len(token_ids))
        context_lengths.append(row.start + length)
        tables.extend(blocks)
        tables.frombytes(bytes(tables.itemsize * (width - len(blocks))))
        longest = max(longest, length)
    shapes = [*((len(column),) for column in columns[:-1]), (len(rows), width)]
    tokens, places, writes, query_starts, contexts, block_tables = staging.upload(columns, shapes)
    if last_drawn is not None:
        fill_unseen(tokens, rows, last_drawn)
    return Inputs(tokens, PagedBatch(places, writes, query_starts, contexts, block_tables, longest))


def slots_of(row: Row) -> list[int]:
    blocks = row.sequence.blocks
    return [
        blocks[position // TOKENS_PER_BLOCK] * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK
        for position in range(row.start, row.start + row.length)
    ]


def fill_unseen(token_ids: Tensor, rows: list[Row], last_drawn: Tensor) -> None:
    """Take the tokens that the host has not seen yet from the last step's draws, on the device."""
    starts = accumulate((row.length for row in rows), initial=0)
    moves = [(start, row.sequence.unseen) for start, row in zip(starts, rows, strict=False)]
    if moves := [move for move in moves if move[1] is not None]:
        targets, sources = upload(np.array(moves, np.int64), token_ids.device).unbind(1)
        token_ids[targets] = last_drawn[sources].to(token_ids.dtype)


def logits_indices(rows: list[Row]) -> list[int]:
    """Which of the step's tokens need logits."""
    places: list[int] = []
    for end, row in zip(accumulate(row.length for row in rows), rows, strict=True):
        places += range(end - row.num_draws, end)
    return places
