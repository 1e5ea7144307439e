"""What the recurrent CUDA kernels must do, whether interpreted or on a GPU. A subclass gives the `backend`."""

import pytest
import torch

from tailrace.engine.kernels.backend import SplitNorm
from tests.engine.kernels.cases import TWIN, normal
from tests.engine.kernels.cuda.agreement import assert_agrees, moved, rounded
from tests.engine.kernels.recurrent_cases import (
    GATED_NORMS,
    OPERATIONS,
    Conv,
    RecurrentSequences,
    Scan,
    gated_norm,
    tell_story,
)

# The interpreter takes milliseconds for each token of each program, so these have few heads and channels.
SMALL = {
    "conv": Conv(4, 70, state_offset=7),
    "gated conv": OPERATIONS["gated conv"],
    "conv of width 1": OPERATIONS["conv of width 1"],
    "delta rule": Scan("delta", 1, 1, 128, 16),
    "delta rule, odd sizes": Scan("delta", 2, 1, 10, 19),
    "mamba-2": Scan("mamba", 2, 2, 16, 16),
    "mamba-2, odd sizes and limits": OPERATIONS["mamba-2, odd sizes and limits"],
}


class Recurrent:
    @pytest.mark.parametrize("operation", SMALL.values(), ids=SMALL)
    def test_a_recurrent_operation_matches_its_twin_and_writes_only_its_targets(self, backend, operation):
        (found, unwritten), (expected, twins) = (tell_story(each, operation) for each in (backend, TWIN))
        assert_agrees(backend, found, expected)
        assert torch.equal(unwritten, twins)

    @pytest.mark.parametrize("spec", GATED_NORMS.values(), ids=GATED_NORMS)
    def test_a_gated_norm_matches_its_twin(self, backend, spec):
        assert_agrees(backend, gated_norm(backend, spec), gated_norm(TWIN, spec))

    @pytest.mark.parametrize("name", ["conv", "delta rule"])
    def test_states_beyond_two_to_the_31_elements_and_the_same_bits_in_chunks(self, backend, name):
        if backend.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 2**34:
            pytest.skip("needs more GPU memory")
        far = 2**31 // SMALL[name].state_size + 1
        sequences = RecurrentSequences(backend, SMALL[name], [4], num_slots=far + 1)
        chunks = sequences.step((0, range(3), 0, [far])), sequences.step((0, range(3, 4), far, []))
        assert torch.equal(torch.cat(chunks), sequences.step((0, range(4), 0, [])))
        assert sequences.cache.states[far].any()

    def test_a_rank_has_no_part_in_the_norms_of_other_groups(self, backend):
        def normed(each):
            x, weight = moved(each, rounded(backend, 2, 20)), (1 + normal(20) / 4).to(each.device)
            norms = tuple(SplitNorm(0, held, range(len(held)), 40, 1e-5) for held in (weight[:0], weight))
            sums = each.sum_squares(x, norms)
            assert not sums[:, 0].any()
            return each.split_rms_norm(x, sums + 7, norms)

        assert_agrees(backend, normed(backend), normed(TWIN))
