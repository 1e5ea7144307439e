"""What latent attention must do on CUDA, whether interpreted or on a GPU. A subclass gives the `backend`."""

import pytest
import torch

from tests.engine.kernels.cases import TWIN
from tests.engine.kernels.cuda.agreement import assert_agrees, pretend_multiprocessors
from tests.engine.kernels.mla_cases import MANY_HEADS, ODD, LatentSequences, Shape

SHAPES = {"odd sizes": ODD, "more heads than a tile": MANY_HEADS, "real ranks": Shape(3, 16, 64, 16, 512)}
# After a prefix: prompts, then drafts, then decoding with a sequence left out; whole, and with contexts split.
PREFIX = 30
STEPS = [([5, 2], 1), ([2, 1], 40), ([1, 0], 1), ([1, 1], 40)]


class LatentAttention:
    @pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
    def test_latent_attention_whole_and_split_over_a_cache_of_stale_nan(self, backend, shape):
        ours, theirs = (LatentSequences(each, shape, [39, 4]) for each in (backend, TWIN))
        theirs.step([PREFIX, 0])
        ours.fill(theirs.cache.latents[:, None])
        ours.done = theirs.done
        for counts, num_multiprocessors in STEPS:
            pretend_multiprocessors(backend, num_multiprocessors)
            assert_agrees(backend, torch.cat(ours.step(counts)), torch.cat(theirs.step(counts)))

    def test_batch_invariant_latent_attention_has_the_same_bits_in_any_steps(self, backend):
        backend.is_batch_invariant = True
        pretend_multiprocessors(backend, 40)
        whole, pieces, twins = (LatentSequences(each, ODD, [39, 4]) for each in (backend, backend, TWIN))
        expected, _ = whole.step([39, 0])
        steps = [[PREFIX, 0], *(counts for counts, _ in STEPS)]
        assert torch.equal(torch.cat([pieces.step(counts)[0] for counts in steps]), expected)
        assert_agrees(backend, expected, twins.step([39, 0])[0])
