"""What a rank remembers of its running sequences, and the rows that a step computes for them.

A sequence has one slot for as long as it runs, and whatever is known of it stands at that index of an array. So a step
is prepared by a fixed number of numpy calls, however many sequences it has.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tailrace.engine.executor.block_table import BlockTable, ragged_range
from tailrace.engine.executor.device_copy import Indices
from tailrace.engine.kernels.lora import NO_ADAPTER
from tailrace.engine.kernels.memory import zeros
from tailrace.ipc.plans import NewSequence, blocks_for


class SequenceListener(Protocol):
    """Keeps something of its own for each running sequence."""

    def start(self, slot: int, new: NewSequence) -> None: ...

    def end(self, slot: int) -> None: ...


class InputBatch:
    """The running sequences' tokens, progress and blocks, in arrays by slot that last from step to step."""

    def __init__(self, num_slots: int, max_model_len: int, num_groups: int = 1) -> None:
        self.num_slots, self.max_model_len = num_slots, max_model_len
        # One more slot takes the tokens that were drawn for sequences which ended while their step was in flight.
        self.token_ids = zeros((num_slots + 1, max_model_len + 1), torch.int32).numpy()
        self.num_tokens = np.zeros(num_slots + 1, np.int64)  # that the host has seen; drafts stand after them
        self.num_prompt_tokens = np.zeros(num_slots, np.int64)
        self.num_starting_tokens = np.zeros(num_slots, np.int64)  # also counts the output from before a preemption
        self.num_cached_tokens = np.zeros(num_slots, np.int64)  # counting the steps in flight, but not their drafts
        self.max_lengths = np.zeros(num_slots, np.int64)
        self.adapter_slots = np.full(num_slots, NO_ADAPTER, np.int32)  # `ActiveAdapters` keeps them
        self.block_table = BlockTable(num_slots, blocks_for(max_model_len), num_groups)
        self.slot_of: dict[int, int] = {}  # by sequence id
        self._free_slots = list(reversed(range(num_slots)))
        self._awaited: Indices | None = None  # the slots whose next tokens are drawn, but not yet seen by the host
        self._last_ids: list[int] = []
        self._last_slots = np.zeros(0, np.int64)

    def add(self, new: NewSequence) -> int:
        slot = self.slot_of[new.sequence_id] = self._free_slots.pop()
        self.token_ids[slot, : len(new.token_ids)] = new.token_ids
        self.num_tokens[slot], self.num_prompt_tokens[slot] = len(new.token_ids), new.num_prompt_tokens
        self.num_starting_tokens[slot], self.num_cached_tokens[slot] = len(new.token_ids), new.num_cached_tokens
        self.max_lengths[slot] = new.num_prompt_tokens + min(new.sampling.max_tokens or 2**31, 2**31)
        self.block_table.clear(slot)
        return slot

    def remove(self, sequence_id: int) -> int:
        self._free_slots.append(slot := self.slot_of.pop(sequence_id))
        self._last_ids = []
        if self._awaited is not None:
            self._awaited = np.where(self._awaited == slot, self.num_slots, self._awaited)
            self.num_tokens[self.num_slots] = 0
        return slot

    def tokens_of(self, slot: int) -> Sequence[int]:
        """A view of the tokens that the host has seen."""
        view: Sequence[int] = self.token_ids[slot, : self.num_tokens[slot]].data
        return view

    def next_rows(self, sequence_ids: list[int], num_tokens: list[int]) -> "Rows":
        """The next uncached tokens of each sequence, which count as cached from now on."""
        if sequence_ids != self._last_ids:
            self._last_ids = sequence_ids
            self._last_slots = np.fromiter(map(self.slot_of.__getitem__, sequence_ids), np.int64)
        slots, lengths = self._last_slots, np.array(num_tokens)
        starts = self.num_cached_tokens[slots]
        self.num_cached_tokens[slots] = ends = starts + lengths
        return Rows(self, slots, starts, lengths, ends >= self.num_tokens[slots], sum(num_tokens))

    def await_tokens(self, rows: "Rows") -> None:
        """The rows' tokens are drawn on the device, and the next step may be launched before `append_tokens`."""
        self._awaited = rows.slots if rows.is_plain_decode else rows.slots[rows.samples]

    def awaited_tokens(self, rows: "Rows") -> Indices:
        """`[2, count]`: the inputs of `rows` that the host has not seen, and their indices among the last draws."""
        assert self._awaited is not None
        draw_of = np.empty(self.num_slots + 1, np.int64)
        draw_of[self._awaited] = np.arange(len(self._awaited))
        [waiting] = (rows.starts == self.num_tokens[rows.slots]).nonzero()
        return np.array([rows.query_starts[waiting], draw_of[rows.slots[waiting]]])

    def append_tokens(self, token_ids: Indices) -> None:
        """One for each awaited slot."""
        slots, self._awaited = self._awaited, None
        assert slots is not None
        ends = self.num_tokens[slots]
        self.token_ids[slots, ends] = token_ids
        self.num_tokens[slots] = ends + 1

    def write_drafts(self, slot: int, token_ids: list[int]) -> None:
        """Put tokens after the sequence's own, for rows to read. They are not yet part of it."""
        self.token_ids[slot, self.num_tokens[slot] :][: len(token_ids)] = token_ids

    def append_accepted(self, slot: int, token_ids: list[int]) -> None:
        """The tokens that were drawn after accepted drafts. The step has cached those drafts."""
        self.write_drafts(slot, token_ids)
        self.num_tokens[slot] += len(token_ids)
        self.num_cached_tokens[slot] += len(token_ids)


class RowStates(NamedTuple):
    """The slots of a pass's recurrent states, as in a `Plan`."""

    sources: Indices  # by row
    targets: Indices  # [3, count]: a row, a number of tokens, and the slot for the row's state after that many


@dataclass(slots=True)
class Rows:
    """One forward pass. Row `i` computes `lengths[i]` tokens of `slots[i]`, from position `starts[i]` on.

    A row that samples has a draw, which is a row of logits, after its last token, and another after each draft.
    """

    batch: InputBatch
    slots: Indices  # the very same array as in the last step if the sequences are the same, so never written to
    starts: Indices
    lengths: Indices  # with the drafts
    samples: NDArray[np.bool_]
    num_tokens: int  # the sum of `lengths`
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by row
    states: RowStates | None = None  # None: every row starts from zeros, and no state is written
    rotary_rows: Indices | None = None  # each token's row of the rotary table, where that is not its position
    is_plain_decode: bool = field(init=False)  # every row has one token and one draw, which needs the least work

    def __post_init__(self) -> None:
        self.is_plain_decode = self.num_tokens == np.count_nonzero(self.samples)

    def add_drafts(self, row: int, token_ids: list[int]) -> None:
        self.batch.write_drafts(self.slots[row], token_ids)
        self.drafts[row], self.is_plain_decode = token_ids, False
        self.lengths[row] += len(token_ids)
        self.num_tokens += len(token_ids)

    def among(self, slots: Collection[int]) -> list[tuple[int, int]]:
        """The row and slot of each sequence that uses some feature. It costs nothing while none does."""
        return [(row, slot) for row, slot in enumerate(self.slots.tolist()) if slot in slots] if slots else []

    @property
    def query_starts(self) -> Indices:
        """Each row's first token among the tokens of the pass."""
        return _offsets(self.lengths)

    @property
    def num_draws(self) -> Indices:
        counts = self.samples.astype(np.int64)
        for row, drafts in self.drafts.items():
            counts[row] += len(drafts)
        return counts

    @property
    def first_draws(self) -> Indices:
        return _offsets(self.num_draws)

    def tokens(self) -> tuple[Indices, Indices]:
        """The slot and the position of each token."""
        if self.num_tokens == len(self.slots):
            return self.slots, self.starts
        return self.slots.repeat(self.lengths), ragged_range(self.starts, self.lengths)

    def draws(self) -> tuple[Indices, Indices]:
        """The slot of each draw, and the position of the token that it follows."""
        if self.is_plain_decode:
            return self.slots, self.starts
        counts = self.num_draws
        return self.slots.repeat(counts), ragged_range(self.starts + self.lengths - counts, counts)

    def logits_indices(self) -> Indices:
        """The tokens of the pass that a draw follows."""
        counts = self.num_draws
        return ragged_range(self.lengths.cumsum() - counts, counts)


def _offsets(lengths: Indices) -> Indices:
    offsets: Indices = lengths.cumsum() - lengths
    return offsets
