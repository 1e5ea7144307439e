"""Under `--batch-invariant` no kernel's bits depend on the batch, whether interpreted or on a GPU.

A subclass gives the `backend`. Where it can, a test looks at float32 results, since 16 bits would hide most changes.
"""

from dataclasses import replace

import pytest
import torch

from tests.engine.kernels import test_experts as moe
from tests.engine.kernels.cases import ACTIVATIONS, attention_spec, normal
from tests.engine.kernels.cuda.agreement import after_a_prefix, assert_agrees, moved, placed, pretend_multiprocessors

PREFIX = 1000  # with what follows, three segments, of which the last begins among the new tokens
SPECS = {
    "full": attention_spec((0, 0), 32, rotary_dim=32, head_norm=True),
    "window": replace(attention_spec((0, 0), 32, window=500), sinks=normal(2), logit_cap=5.0, has_gate=True),
}


def assert_same_in_any_batch(operation, *rows, sizes):
    """`operation` of the last few rows has the bits that they have among all."""
    together = operation(*rows)
    for size in sizes:
        assert torch.equal(operation(*(each[-size:].clone() for each in rows)), together[-size:]), size


def attend_in_steps(backend, spec, steps):
    """The first sequence's results. A step gives each sequence's tokens, and the multiprocessors to pretend."""
    lengths = [sum(counts[index] for counts, _ in steps) for index in range(2)]
    ours, theirs = after_a_prefix(backend, spec, [PREFIX + lengths[0], max(lengths[1], 1)], [PREFIX, 0])
    found = []
    for counts, num_multiprocessors in steps:
        pretend_multiprocessors(backend, num_multiprocessors)
        found.append(ours.step(counts)[0])
    assert_agrees(backend, torch.cat(found), theirs.step([lengths[0], 0])[0])
    return torch.cat(found)


class Invariance:
    def test_products_with_each_tile(self, backend):
        x, weight = moved(backend, normal(300, 600)), normal(40, 600, seed=1) / 16
        plain, gated = backend.pack(weight, normal(40)), backend.pack_gated(*weight.chunk(2))
        for operation in (
            lambda x: backend.logits(x, plain),
            lambda x: backend.gated_linear(x, gated, ACTIVATIONS["clamped"]),
        ):
            assert_same_in_any_batch(operation, x, sizes=(1, 16, 17, 65))

    def test_routing_and_experts_with_each_tile(self, backend):
        router, routing = backend.pack_router(normal(6, 300) / 16), placed(backend, moe.ROUTINGS["softmax"])
        experts, x = moe.pack_experts(backend, moe.SPECS["biased"]), moved(backend, normal(66, 300))

        def mix(x):
            chosen, weights = backend.route(x, router, routing)
            return torch.cat([backend.moe(x, experts, chosen, weights).float(), weights], dim=1)

        assert_same_in_any_batch(mix, x, sizes=(1, 3, 17))

    def test_norms_and_logprobs(self, backend):
        x, gains = normal(5, 1001).to(backend.device), normal(1001).to(backend.device)
        assert_same_in_any_batch(lambda x: backend.rms_norm(x, gains, 1e-5), moved(backend, x), sizes=(1, 2))
        assert_same_in_any_batch(backend.log_softmax, x, sizes=(1, 2))

    @pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
    def test_attention_in_a_prompt_in_chunks_and_in_decoding_whole_or_split(self, backend, spec):
        at_once = attend_in_steps(backend, spec, [([36, 0], 1)])
        steps = [([1, 0], 8), ([1, 1], 1), ([21, 5], 1), ([1, 0], 1), ([1, 1], 8), ([3, 0], 8), ([8, 2], 5)]
        assert torch.equal(attend_in_steps(backend, spec, steps), at_once)
