"""Batches built from lists, for checks at start-up, benchmarks and tests. Real steps use `InputBuffers`."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK, PagedBatch

Tables = Sequence[Sequence[int]]  # the blocks of each sequence, in rows of one length


def paged_batch(
    spans: Sequence[range],
    *tables: Tables,
    state_sources: Sequence[int] | None = None,
    state_targets: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> PagedBatch:
    """Each sequence runs the positions of its span. There is one of `tables` for each group.

    Unless told otherwise, every sequence starts from the zero state, and no state is written.
    """
    column = partial(torch.tensor, dtype=torch.int32, device=device)
    positions = [position for span in spans for position in span]
    return PagedBatch(
        positions=column(positions),
        slots=tuple(column(_slots(spans, each)) for each in tables),
        query_starts=column([0, *accumulate(map(len, spans))]),
        context_lengths=column([span.stop for span in spans]),
        block_tables=tuple(map(column, tables)),
        state_sources=column([0] * len(spans) if state_sources is None else state_sources),
        state_targets=column([0] * len(positions) if state_targets is None else state_targets),
        max_query_length=max(map(len, spans)),
    )


def states_in_place(spans: Sequence[range], slots: Sequence[int]) -> tuple[list[int], list[int]]:
    """The `state_sources` and `state_targets` with which each sequence keeps its state in one slot of its own."""
    pairs = list(zip(spans, slots, strict=True))
    sources = [slot if span.start else 0 for span, slot in pairs]
    return sources, [slot if position == span[-1] else 0 for span, slot in pairs for position in span]


def _slots(spans: Sequence[range], tables: Tables) -> list[int]:
    return [
        table[position // TOKENS_PER_BLOCK] * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK
        for span, table in zip(spans, tables, strict=True)
        for position in span
    ]
