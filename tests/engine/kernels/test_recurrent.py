import random

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import TWIN, every_level, relative_error
from tests.engine.kernels.recurrent_cases import (
    GATED_NORMS,
    LENGTHS,
    OPERATIONS,
    STORY,
    RecurrentSequences,
    gated_norm,
    tell_story,
)

every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def each_whole(backend, operation, lengths):
    sequences = RecurrentSequences(backend, operation, lengths)
    return [sequences.step((number, range(length), 0, [])) for number, length in enumerate(lengths)]


@every_level
@every_operation
def test_an_operation_matches_its_twin_and_writes_only_its_targets(level, operation):
    (found, unwritten), (expected, twins) = (tell_story(each, operation) for each in (CpuBackend(level, 2), TWIN))
    assert relative_error(found, expected) < 1e-5
    assert torch.equal(unwritten, twins)


@every_level
@every_operation
def test_forks_and_rejected_drafts_leave_the_bits_of_a_sequence_that_ran_whole(level, operation):
    whole = each_whole(CpuBackend(level, 1), operation, LENGTHS)
    expected = torch.cat([whole[number][span.start : span.stop] for parts in STORY for number, span, _, _ in parts])
    assert torch.equal(tell_story(CpuBackend(level, 3), operation)[0], expected)


@every_level
@every_operation
def test_the_bits_do_not_depend_on_how_steps_cut_the_sequences(level, operation):
    backend, lengths, dice = CpuBackend(level, 2), [70, 33, 5], random.Random(0)
    whole, sequences = each_whole(backend, operation, lengths), RecurrentSequences(backend, operation, lengths)
    done = [0] * len(lengths)
    while done != lengths:
        spans = [range(at, min(at + dice.choice([0, 1, 1, 2, 9]), end)) for at, end in zip(done, lengths, strict=True)]
        parts = [(n, span, span.start and 1 + n, [1 + n] if span else []) for n, span in enumerate(spans)]
        expected = torch.cat([rows[span.start : span.stop] for rows, span in zip(whole, spans, strict=True)])
        assert torch.equal(sequences.step(*parts), expected)
        done = [span.stop for span in spans]


@every_level
@pytest.mark.parametrize("spec", GATED_NORMS.values(), ids=GATED_NORMS)
def test_a_gated_norm_matches_its_twin(level, spec):
    assert relative_error(gated_norm(CpuBackend(level, 2), spec), gated_norm(TWIN, spec)) < 1e-5


@pytest.mark.parametrize("name", ["conv", "delta rule", "mamba-2"])
def test_what_would_reach_outside_the_memory_is_refused(name):
    backend = CpuBackend("portable", 1)
    sequences = RecurrentSequences(backend, OPERATIONS[name], [2])
    for source, target in [(24, 1), (-1, 1), (0, 24), (0, -1)]:
        with pytest.raises(IndexError, match="slot is outside the cache"):
            sequences.step((0, range(2), source, [target]))
    sequences.cache = backend.new_state_cache(2, OPERATIONS[name].state_size - 1)
    with pytest.raises(ValueError, match="expected a contiguous"):
        sequences.step((0, range(2), 0, [1]))
