"""The changes that a step's requests make to its logits: gathered on the host, then applied to all rows at once.

An edited row keeps a finite logit, and holds no NaN that the model did not put there.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.executor.device_copy import upload


class LogitsEdits:
    """The tokens that the logits processors rule out in one step, by draw."""

    def __init__(self, vocab_size: int) -> None:
        self.errors: dict[int, str] = {}  # by draw; it counts only if the drafts before it are accepted
        self._vocab_size = vocab_size
        self._forbidden: dict[int, set[int]] = {}
        self._allowed: dict[int, NDArray[np.uint8]] = {}

    def forbid(self, draw: int, token_ids: list[int]) -> None:
        self._forbidden.setdefault(draw, set()).update(token_ids)

    def allow_only(self, draw: int, bits: NDArray[np.uint8]) -> None:
        """Once a draw. Token `t` is allowed by bit `t % 8` of byte `t // 8`."""
        self._allowed[draw] = bits

    def allows(self, draw: int, token: int) -> bool:
        """By what has been said of that draw so far."""
        bits = self._allowed.get(draw)
        return token not in self._forbidden.get(draw, ()) and (bits is None or bool(bits[token // 8] >> token % 8 & 1))

    def apply(self, logits: Tensor) -> None:
        self._fail_empty_draws()
        if forbidden := [draw * self._vocab_size + token for draw, ids in self._forbidden.items() for token in ids]:
            logits.view(-1).index_fill_(0, upload(np.array(forbidden), logits.device), -torch.inf)
        if self._allowed:
            (mask_on_host if logits.is_cpu else mask_on_device)(logits, self._allowed)

    def _fail_empty_draws(self) -> None:
        """A draw with no token left gets an error and keeps its logits, since a row of -inf would sample as NaN."""
        for draw in self._forbidden.keys() | self._allowed.keys():
            if not self._allows_a_token(draw):
                self.errors.setdefault(draw, "no token is left to draw: the request's constraints rule out all of them")
                self._forbidden.pop(draw, None)
                self._allowed.pop(draw, None)

    def _allows_a_token(self, draw: int) -> bool:
        forbidden, bits = self._forbidden.get(draw, ()), self._allowed.get(draw)
        if bits is None:
            return len(forbidden) < self._vocab_size
        if np.count_nonzero(bits) > len(forbidden):
            return True
        return not set(np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()).issubset(forbidden)


# For each byte of a mask, what to add to its eight logits.
_OFFSETS = np.array([[0 if byte >> bit & 1 else -np.inf for bit in range(8)] for byte in range(256)], np.float32)


def mask_on_device(logits: Tensor, allowed: dict[int, NDArray[np.uint8]]) -> None:
    draws, masks, table = (
        upload(each, logits.device) for each in (np.array(list(allowed)), np.stack(list(allowed.values())), _OFFSETS)
    )
    logits[draws] += table[masks.int()].flatten(1)[:, : logits.shape[1]]


def mask_on_host(logits: Tensor, allowed: dict[int, NDArray[np.uint8]]) -> None:
    """The same, a row at a time and four times as fast."""
    rows = logits.numpy()
    for draw, bits in allowed.items():
        rows[draw] += _OFFSETS.take(bits, axis=0).reshape(-1)[: rows.shape[1]]
