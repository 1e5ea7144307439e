"""Gives a step's rows their drafts, the same on every rank. Only rank 0 has drafters; a row takes the first offer."""

from itertools import accumulate

import numpy as np
import torch

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.sequence import Row
from tailrace.engine.executor.spec_decode.drafter import Drafter


def add_drafts(
    rows: list[Row], reserved: list[int], drafters: list[Drafter], group: RankGroup, device: torch.device
) -> None:
    limits = [_limit(row, count) if count else 0 for row, count in zip(rows, reserved, strict=True)]
    for drafter in drafters:
        open_limits = [0 if row.drafts else limit for row, limit in zip(rows, limits, strict=True)]
        for row, drafts in zip(rows, drafter.draft(rows, open_limits), strict=True):
            row.drafts = row.drafts or drafts
    if group.size > 1 and any(limits):
        _share(rows, limits, group, device)


def _limit(row: Row, reserved: int) -> int:
    """The scheduler knows where the context ends; a draft past `max_tokens` would only be wasted."""
    return max(0, min(reserved, row.sequence.max_length - len(row.sequence.token_ids) - 1)) if row.samples else 0


def _share(rows: list[Row], limits: list[int], group: RankGroup, device: torch.device) -> None:
    """Each row takes as many places as its limit, which every rank knows; unused ones are negative."""
    places = [
        token
        for row, limit in zip(rows, limits, strict=True)
        for token in row.drafts + [-1] * (limit - len(row.drafts))
    ]
    places = group.broadcast(upload(np.array(places), device)).tolist()
    for row, limit, end in zip(rows, limits, accumulate(limits), strict=True):
        row.drafts = [token for token in places[end - limit : end] if token >= 0]
