"""Under LongRoPE, every token of a sequence is computed anew once the sequence outgrows the original context."""

import pytest
import torch

from tailrace.engine.executor import startup
from tailrace.engine.executor.spec_decode.drafter import StepCost
from tests.engine.executor.rig import Engine
from tests.engine.models.rig import save_tiny

SHORT = 40
ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5] * 3,
    "long_factor": [4.0] * 6,
    "partial_rotary_factor": 0.75,
}
SAMPLING = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 14, "logit_bias": {7: 30.0}}
# They share two blocks, which mean one thing to a short sequence and another to a long one.
PROMPTS = [[5, 6, *[7] * 6] * 4 + [7] * extra for extra in (1, 12, 8, 7, 9, 2)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    return str(folder), save_tiny(folder, "phi3", rope_parameters=ROPE, original_max_position_embeddings=SHORT)


@torch.inference_mode()
def test_each_token_has_the_logprob_that_transformers_gives_it_at_that_length(model):
    engine = Engine(model[0], load_format="auto", dtype="float32", backend="plain")
    for prompt in PROMPTS:
        output = engine.generate(prompt, **SAMPLING)
        for count, (token, found) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            logits = model[1](torch.tensor([prompt + output.token_ids[:count]]), use_cache=False).logits[0, -1]
            assert found.logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-4)
    assert engine.totals.cached_tokens and not engine.totals.preemptions


@pytest.mark.parametrize("mode", [{"speculative": "ngram"}, {"async_scheduling": True}], ids=str)
def test_scheduling_changes_no_bit(model, monkeypatch, mode):
    monkeypatch.setattr(startup, "measure_step_cost", lambda runner, length: StepCost(1, 0.005))
    requests = [(prompt, SAMPLING | {"n": 2}) for prompt in PROMPTS]
    expected = Engine(model[0], load_format="auto", enable_prefix_caching=False).alone(requests)
    engine = Engine(model[0], load_format="auto", max_num_batched_tokens=24, **mode)
    assert engine.together(requests) == expected
    assert engine.totals.accepted_drafts or engine.num_overlaps
