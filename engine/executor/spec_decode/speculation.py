"""Gives a step's rows their drafts, the same on every rank. Only rank 0 has drafters; a row takes the first offer."""

import numpy as np
import torch

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.spec_decode.drafter import Drafter


def add_drafts(
    rows: Rows, reserved: list[int], drafters: list[Drafter], group: RankGroup, device: torch.device
) -> None:
    limits = _limits(rows, reserved) if any(reserved) else {}
    offers: dict[int, list[int]] = {}
    for drafter in drafters:
        offers |= drafter.draft(rows, {row: limit for row, limit in limits.items() if not offers.get(row)})
    if group.size > 1 and limits:
        offers = _broadcast(offers, limits, group, device)
    for row, drafts in offers.items():
        if drafts:
            rows.add_drafts(row, drafts)
    for drafter in drafters:
        drafter.follow(rows)


def _limits(rows: Rows, reserved: list[int]) -> dict[int, int]:
    """By row, for those that may have a draft. One past `max_tokens` would only be wasted."""
    room = rows.batch.max_lengths[rows.slots] - rows.batch.num_tokens[rows.slots] - 1
    return {row: limit for row, limit in enumerate((np.minimum(reserved, room) * rows.samples).tolist()) if limit > 0}


def _broadcast(
    offers: dict[int, list[int]], limits: dict[int, int], group: RankGroup, device: torch.device
) -> dict[int, list[int]]:
    """Rank 0's offers. They are padded with -1 to a shape that follows from the limits, which every rank knows."""
    padded = np.full((len(limits), max(limits.values())), -1)
    for line, row in zip(padded, limits, strict=True):
        drafts = offers.get(row, [])
        line[: len(drafts)] = drafts
    lines = group.broadcast(upload(padded, device)).tolist()
    return {row: [token for token in line if token >= 0] for row, line in zip(limits, lines, strict=True)}
