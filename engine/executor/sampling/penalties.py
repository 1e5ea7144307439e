"""The logit bias, then the repetition penalty, then the presence and frequency penalties.

The device holds a list for each slot, with an entry for each token that is biased or has occurred. A step sends only
the entries of its new tokens, so the host's work does not grow with the context, nor the device's with the vocabulary.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tailrace.engine.executor.device_copy import Indices, upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.kernels.memory import zeros
from tailrace.ipc.plans import NewSequence

_HUGE = 1e15  # decides any draw, and its square still fits a float32
_TOKEN, _BIAS, _FACTOR, _PENALTY = range(4)  # an entry's columns; float32 holds every token id exactly
_COUNTED_COLUMNS = np.array([[_TOKEN], [_FACTOR], [_PENALTY]])


class Penalties:
    """The entries of every sequence that has a penalty or a bias, and the counts that they follow from."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._biases: dict[int, dict[int, float]] = {}  # by slot, for every sequence that has entries
        self._is_used = np.zeros(num_slots, np.bool_)
        self._factor, self._presence, self._frequency = np.zeros((3, num_slots))
        self._num_entries, self._num_counted = np.zeros((2, num_slots), np.int64)
        self._entry_of = zeros((num_slots, vocab_size), torch.int32).numpy()  # by token: its entry's index, or -1
        self._counts = zeros((num_slots, vocab_size), torch.int32).numpy()  # by entry: over the output
        self._entries = torch.zeros(num_slots, 1, 4, device=device)  # widened when a list outgrows it

    def start(self, slot: int, new: NewSequence) -> None:
        sampling = new.sampling
        factor = min(max(sampling.repetition_penalty, 1 / _HUGE), _HUGE)
        if not (sampling.logit_bias or factor != 1 or sampling.presence_penalty or sampling.frequency_penalty):
            return
        self._biases[slot], self._is_used[slot], self._factor[slot] = sampling.logit_bias, True, factor
        self._presence[slot], self._frequency[slot] = sampling.presence_penalty, sampling.frequency_penalty
        first = new.num_prompt_tokens if factor == 1 else 0  # only the repetition penalty looks at the prompt
        seen, biased = np.array(new.token_ids[first:], np.int64), np.array(list(sampling.logit_bias), np.int64)
        token_ids, entry_of = np.union1d(seen, biased), self._entry_of[slot]
        count = self._num_entries[slot] = len(token_ids)
        entry_of[:], entry_of[token_ids] = -1, np.arange(count)
        counts = np.bincount(entry_of[seen[new.num_prompt_tokens - first :]], minlength=count)
        self._counts[slot, :count], self._num_counted[slot] = counts, len(new.token_ids)

        entries = np.zeros((count, 4), np.float32)
        entries[:, _TOKEN], entries[:, _FACTOR] = token_ids, 1
        entries[entry_of[biased], _BIAS] = _bounded(list(sampling.logit_bias.values()))
        entries[entry_of[seen], _FACTOR] = factor
        entries[:, _PENALTY] = np.where(counts, self._penalty(slot, counts), 0)
        self._reserve(count)
        self._entries[slot, count:].zero_()  # so that the entries to come have no bias
        self._entries[slot, :count] = upload(entries, self._device)

    def end(self, slot: int) -> None:
        self._biases.pop(slot, None)
        self._is_used[slot] = self._num_entries[slot] = 0

    def apply(self, rows: Rows, draw_slots: Indices, logits: Tensor) -> None:
        if not self._biases:
            return
        slots = rows.slots[self._is_used[rows.slots]]
        while len(slots := slots[self._num_counted[slots] < rows.batch.num_tokens[slots]]):
            self._count(slots, rows.batch.token_ids[slots, self._num_counted[slots]])
        flat, lengths = logits.view(-1), self._num_entries[draw_slots]
        drafted = self._for_drafts(rows, flat) if rows.drafts else None  # from the logits as the model gave them
        ends = lengths.cumsum()
        if total := int(ends[-1]):
            shifts = draw_slots * self._entries.shape[1] - ends + lengths
            penalize_rows(logits, self._entries.view(-1, 4), upload(np.array([lengths, shifts]), self._device), total)
        if drafted:
            flat.index_copy_(0, *drafted)

    def _count(self, slots: Indices, token_ids: Indices) -> None:
        """One more token of output for each slot."""
        indices, ends = self._entry_of[slots, token_ids], self._num_entries[slots]
        is_new = indices < 0
        self._entry_of[slots, token_ids] = indices = np.where(is_new, ends, indices)
        self._counts[slots, indices] = counts = np.where(is_new, 1, self._counts[slots, indices] + 1)
        self._num_entries[slots] = ends + is_new
        self._num_counted[slots] += 1
        self._reserve(int(indices.max()) + 1)
        values = np.array([token_ids, self._factor[slots], self._penalty(slots, counts)], np.float32)
        targets = (slots * self._entries.shape[1] + indices) * 4 + _COUNTED_COLUMNS
        self._entries.put_(upload(targets, self._device), upload(values, self._device))

    def _for_drafts(self, rows: Rows, flat: Tensor) -> tuple[Tensor, Tensor] | None:
        """Indices and values of the logits that drafts change: a draw counts the drafts before it as output."""
        indices, entries, first_draws, vocab_size = [], [], rows.first_draws, self._entry_of.shape[1]
        for row, slot in rows.among(self._biases):
            drafts = rows.drafts.get(row, [])
            for ahead in range(1, len(drafts) + 1):
                for token, count in Counter(drafts[:ahead]).items():
                    index = self._entry_of[slot, token]
                    penalty = self._penalty(slot, count + (self._counts[slot, index] if index >= 0 else 0))
                    indices.append((first_draws[row] + ahead) * vocab_size + token)
                    entries.append((token, _bounded(self._biases[slot].get(token, 0)), self._factor[slot], penalty))
        if not indices:
            return None
        where = upload(np.array(indices), self._device)
        return where, _penalized(flat[where], upload(np.array(entries, np.float32), self._device))

    def _penalty(self, slots: Indices | int, counts: Any) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return _bounded(self._presence[slots] + counts * self._frequency[slots])

    def _reserve(self, num_entries: int) -> None:
        if num_entries > (width := self._entries.shape[1]):
            self._entries = functional.pad(self._entries, (0, 0, 0, max(num_entries - width, width)))


def penalize_rows(logits: Tensor, entries: Tensor, layout: Tensor, total: int) -> None:
    """The device's part. `layout` is `[2, rows]`: each row's number of entries, and how far they stand in `entries`
    from where they would if the rows' lists were laid end to end. `total` spares the host a wait for their sum.
    """
    lengths, shifts = layout
    row_of = torch.repeat_interleave(lengths, output_size=total)
    chosen = entries.index_select(0, shifts.take(row_of) + torch.arange(total, device=logits.device))
    where = chosen[:, _TOKEN].long().add_(row_of, alpha=logits.shape[1])
    logits.put_(where, _penalized(logits.take(where), chosen))


def _penalized(logits: Tensor, entries: Tensor) -> Tensor:
    _, bias, factor, penalty = entries.unbind(1)
    biased = logits + bias
    return torch.where(biased > 0, biased / factor, biased * factor) - penalty


def _bounded(numbers: Any) -> NDArray[np.float64]:
    bounded: NDArray[np.float64] = np.minimum(np.maximum(numbers, -_HUGE), _HUGE)
    return bounded
