"""Logprobs for the rows that ask. They are computed on the device and read later; every one is finite."""

import torch
from torch import Tensor

from tailrace.engine.executor.device_copy import download
from tailrace.ipc.generation import Logprob

_IMPOSSIBLE = -9999.0  # as OpenAI's API writes it
_GROUP = 128


class Logprobs:
    """Of `token_ids`, under `[rows, vocabulary]` logprobs, which are overwritten.

    Rows share a `Logprobs` only if they ask for the same `num_top`, because torch breaks ties by that number.
    """

    def __init__(self, logprobs: Tensor, token_ids: Tensor, num_top: int) -> None:
        logprobs.nan_to_num_(nan=_IMPOSSIBLE).clamp_(min=_IMPOSSIBLE)
        chosen = logprobs.gather(1, token_ids[:, None])
        top = _top(logprobs, min(num_top, logprobs.shape[1]))
        ranks = logprobs.gt_(chosen).sum(1).int() + 1  # a sum of ones and zeros is exact in any order
        self._columns = [download(column) for column in (chosen[:, 0], ranks, *top)]

    def read(self) -> list[Logprob]:
        return [Logprob(*fields) for fields in zip(*(column.tolist() for column in self._columns), strict=True)]


def _top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Ids and values. A maximum is many times cheaper than `topk`, so only the groups that peak highest are sorted."""
    rows, width = logprobs.shape
    grouped = width - width % _GROUP
    ids = torch.arange(width, device=logprobs.device)
    peaks = logprobs[:, :grouped].view(rows, grouped // _GROUP, _GROUP).amax(2)
    best = peaks.topk(min(count, peaks.shape[1])).indices
    ids = torch.cat([(best[:, :, None] * _GROUP + ids[:_GROUP]).flatten(1), ids[grouped:].expand(rows, -1)], dim=1)
    top = logprobs.gather(1, ids).topk(count)
    return ids.gather(1, top.indices), top.values
