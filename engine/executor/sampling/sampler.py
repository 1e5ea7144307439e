"""One batched draw a step. Only logits processors, logprobs and drafts take any work row by row."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.executor.device_copy import Indices, Staging, download, upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.sampling.logits_edits import LogitsEdits
from tailrace.engine.executor.sampling.logits_processors import LogitsProcessor, processors_for
from tailrace.engine.executor.sampling.logprobs import Logprobs
from tailrace.engine.executor.sampling.penalties import Penalties
from tailrace.engine.executor.sampling.randomness import stream_key, uniform
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.engine.kernels import Backend
from tailrace.engine.kernels.plain import cut_logits
from tailrace.ipc.generation import Logprob
from tailrace.ipc.plans import NewSequence

# In place of a token that could not be drawn after a draft. The row stops short of it, since an earlier token may end
# the choice; if none does, the next step meets the same fault and reports it.
FAILED = -1

# Beyond these a temperature changes no draw, and dividing by it could overflow.
_COLDEST, _HOTTEST = 1e-6, 1e20
_COLUMNS = (torch.float32, torch.int32, torch.float32, torch.float32, torch.float32)  # of `Backend.sample`


@dataclass(slots=True)
class SamplerOutput:
    """What a step drew: one token for each row of its logits."""

    token_ids: Tensor
    peaks: Tensor | None = None  # on the host: the model's largest logit in each row, which is NaN if any is
    errors: dict[int, str] = field(default_factory=dict)  # by row of the step
    logprobs: list[tuple[list[int], Logprobs]] = field(default_factory=list)  # each with the draws that it covers

    def read_logprobs(self) -> dict[int, Logprob]:
        return {draw: each for draws, part in self.logprobs for draw, each in zip(draws, part.read(), strict=True)}


def row_peaks(logits: Tensor) -> Tensor:
    return logits.amax(1)


class Sampler:
    """Holds each sequence's sampling settings by slot. `constraints` must hear of a sequence before it does."""

    def __init__(
        self,
        backend: Backend,
        num_slots: int,
        vocab_size: int,
        eos_token_ids: list[int],
        constraints: Constraints | None = None,
        *,
        reports_processed: bool = False,
    ) -> None:
        self._backend = backend
        self._eos_token_ids = eos_token_ids
        self._constraints = constraints
        self._reports_processed = reports_processed
        self._settings = np.zeros((4, num_slots))  # temperature, top-k, top-p, min-p
        self._keys = np.zeros(num_slots, np.uint64)
        self._penalties = Penalties(num_slots, vocab_size, backend.device)
        self._processors: dict[int, list[LogitsProcessor]] = {}  # by slot, for those that have any
        self._num_top: dict[int, int] = {}  # by slot, for those that want logprobs
        self._staging = Staging([(1, dtype) for dtype in _COLUMNS], backend.device)
        self._staged_slots: Indices | None = None
        self._is_greedy = False  # every one of those is

    def start(self, slot: int, new: NewSequence) -> None:
        sampling = new.sampling
        temperature = 0 if sampling.temperature < _COLDEST else min(sampling.temperature, _HOTTEST)
        top_k, top_p = min(max(sampling.top_k, 0), 2**31 - 1), max(sampling.top_p, 1e-9)
        self._settings[:, slot] = (temperature, top_k, top_p, sampling.min_p) if temperature else (0, 0, 1, 0)
        self._keys[slot] = stream_key(new.seed, new.sample)
        self._penalties.start(slot, new)
        processors = processors_for(new, self._eos_token_ids)
        if self._constraints and (constraint := self._constraints.processor_for(slot)):
            processors.append(constraint)
        if processors:
            self._processors[slot] = processors
        if sampling.logprobs is not None:
            self._num_top[slot] = sampling.logprobs

    def end(self, slot: int) -> None:
        self._penalties.end(slot)
        self._processors.pop(slot, None)
        self._num_top.pop(slot, None)

    def sample(self, rows: Rows, logits: Tensor) -> SamplerOutput:
        """`logits` has a row for each draw of `rows`, and is overwritten. The host must have seen every token."""
        slots, positions = rows.draws()
        settings = self._upload_settings(slots, positions)
        groups = self._logprob_groups(slots) if self._num_top else {}
        picks = [upload(np.array(draws), logits.device) for draws in groups.values()]
        kept = [logits.index_select(0, pick) for pick in picks if not self._reports_processed]
        peaks = download(row_peaks(logits))
        self._penalties.apply(rows, slots, logits)
        errors = self._run_processors(rows, logits) if self._processors else {}
        if self._reports_processed:
            kept = [cut_logits(logits[pick], *(column[pick] for column in settings[:4])) for pick in picks]
        output = SamplerOutput(self._backend.sample(logits, *settings), peaks)
        for (num_top, draws), pick, picked in zip(groups.items(), picks, kept, strict=True):
            logprobs = Logprobs(self._backend.log_softmax(picked), output.token_ids[pick], num_top)
            output.logprobs.append((draws, logprobs))
        if errors:
            row_of = {draw: row for row, draw in enumerate(rows.first_draws.tolist()) if rows.samples[row]}
            output.errors = {row_of[draw]: error for draw, error in errors.items() if draw in row_of}
            for draw in errors.keys() - row_of:
                output.token_ids[draw] = FAILED
        return output

    def _upload_settings(self, slots: Indices, positions: Indices) -> list[Tensor]:
        if slots is not self._staged_slots:
            if len(slots) != len(self._staging.arrays[0]):
                self._staging = Staging([(len(slots), dtype) for dtype in _COLUMNS], self._backend.device)
            settings = self._settings[:, slots]
            for array, values in zip(self._staging.arrays, settings, strict=False):
                array[:] = values
            self._staged_slots, self._is_greedy = slots, not settings[0].any()
        elif self._is_greedy:
            return self._staging.tensors
        self._staging.arrays[4][:] = uniform(self._keys[slots], positions + 1)
        self._staging.upload()
        return self._staging.tensors

    def _logprob_groups(self, slots: Indices) -> dict[int, list[int]]:
        """The draws that want logprobs, by their number of top tokens."""
        groups = defaultdict(list)
        for draw, slot in enumerate(slots.tolist()):
            if slot in self._num_top:
                groups[self._num_top[slot]].append(draw)
        return groups

    def _run_processors(self, rows: Rows, logits: Tensor) -> dict[int, str]:
        """Returns the errors, by draw."""
        edits, first_draws = LogitsEdits(logits.shape[1]), rows.first_draws.tolist()
        for row, slot in rows.among(self._processors):
            if rows.samples[row]:
                for processor in self._processors[slot]:
                    processor.edit(edits, first_draws[row], rows.batch.tokens_of(slot), rows.drafts.get(row, []))
        edits.apply(logits)
        return edits.errors
