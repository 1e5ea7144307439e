import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engine.executor.input_batch import InputBatch
from tailrace.engine.executor.sampling.logits_edits import mask_on_device, mask_on_host
from tailrace.engine.executor.sampling.randomness import stream_key, uniform
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.kernels import select_backend
from tailrace.ipc.generation import Sampling
from tests.engine.executor.rig import EOS, Engine, new_sequence

VOCABULARY = 12
LOGITS = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0)) * 2
tokens = st.integers(0, VOCABULARY - 1)


def draw(requests, *, processed=False, kernels="auto"):
    """Each request is (prompt, output so far, drafts, sampling); every draw sees `LOGITS`."""
    batch, backend = InputBatch(len(requests), 16), select_backend(kernels, num_threads=1)
    sampler = Sampler(backend, len(requests), VOCABULARY, [EOS], reports_processed=processed)
    for index, (prompt, output, _, sampling) in enumerate(requests):
        new = new_sequence(index, prompt, output, sampling)
        sampler.start(batch.add(new), new)
    rows = batch.next_rows(list(range(len(requests))), [len(prompt + output) for prompt, output, *_ in requests])
    for row, (_, _, drafts, _) in enumerate(requests):
        rows.add_drafts(row, drafts)
    return sampler.sample(rows, LOGITS.repeat(rows.num_draws.sum(), 1))


def by_the_book(prompt, output, sampling):
    logits = LOGITS.tolist()
    for token in range(VOCABULARY):
        logits[token] += sampling.logit_bias.get(token, 0)
        if token in prompt + output:
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        logits[token] -= sampling.presence_penalty * (token in output) + sampling.frequency_penalty * output.count(
            token
        )
        is_early = len(output) < sampling.min_tokens and token in [EOS, *sampling.stop_token_ids]
        if is_early or any([*prompt, *output, token][-len(phrase) :] == phrase for phrase in sampling.banned):
            logits[token] = -math.inf
    return torch.tensor(logits).log_softmax(0).clamp(min=-9999)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.lists(tokens, min_size=1, max_size=5),
    st.lists(tokens, max_size=5),
    st.lists(tokens, max_size=3),
    st.fixed_dictionaries(
        {},
        optional={
            "logit_bias": st.dictionaries(tokens, st.floats(-5, 5), max_size=3),
            "repetition_penalty": st.floats(0.5, 2),
            "presence_penalty": st.floats(-2, 2),
            "frequency_penalty": st.floats(-2, 2),
            "min_tokens": st.integers(0, 8),
            "stop_token_ids": st.lists(tokens, max_size=2),
            "banned": st.lists(st.lists(tokens, min_size=1, max_size=2), max_size=6),
        },
    ),
)
def test_penalties_and_logits_processors_hold_at_every_drafted_position(prompt, output, drafts, sampling):
    drawn = draw([(prompt, output, drafts, sampling | {"logprobs": VOCABULARY})], processed=True)
    for ahead, logprob in drawn.read_logprobs().items():
        wanted = by_the_book(prompt, output + drafts[:ahead], Sampling(**sampling))
        torch.testing.assert_close(torch.tensor(logprob.top_logprobs), wanted[logprob.top_ids], atol=1e-4, rtol=1e-5)
        assert logprob.logprob > -9999


@pytest.mark.parametrize("mask", [mask_on_host, mask_on_device])
def test_a_mask_leaves_the_allowed_tokens_of_its_row_and_all_of_the_others(mask):
    logits, wanted = LOGITS.repeat(3, 1), LOGITS.repeat(3, 1)
    mask(logits, {2: np.array([0b11111110, 0b0111], np.uint8), 0: np.array([0b11111111, 0b1101], np.uint8)})
    wanted[2, [0, 11]] = wanted[0, 9] = -math.inf
    assert torch.equal(logits, wanted)


def test_consecutive_seeds_draw_from_the_distribution():
    count = 4000
    drawn = draw([([0], [], [], {"seed": seed, "temperature": 2.0}) for seed in range(count)]).token_ids
    wanted = (LOGITS / 2).softmax(0) * count
    assert ((drawn.bincount(minlength=VOCABULARY) - wanted) ** 2 / wanted).sum() < 31  # chi-squared at 99.9%


def test_neighbouring_seeds_samples_and_positions_are_unrelated():
    keys = np.array([[[stream_key(seed, sample)] for sample in range(16)] for seed in range(32)], np.uint64)
    grid = uniform(keys, np.arange(32))
    assert 0 <= grid.min() < grid.max() < 1
    for axis in range(3):
        assert abs(np.corrcoef(grid.ravel(), np.roll(grid, 1, axis).ravel())[0, 1]) < 0.03


def test_raw_logprobs_ignore_the_settings_and_processed_ones_follow_them():
    second, first = LOGITS.argsort()[-2:].tolist()
    request = ([0], [], [], {"logprobs": 2, "top_k": 1, "temperature": 0.5, "banned": [[first]]})
    raw, processed = (draw([request], processed=mode).read_logprobs()[0] for mode in (False, True))
    assert (raw.rank, raw.top_ids) == (2, [first, second])
    assert raw.logprob == pytest.approx(LOGITS.log_softmax(0)[second].item())
    assert (processed.rank, processed.top_ids[0], processed.top_logprobs) == (1, second, [0, -9999])


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-42},
        {"temperature": 1e300, "banned": [[1]]},
        {"top_p": 1e-300},
        {"top_k": 2**62},
        {"min_p": 1.0},
        {"repetition_penalty": 1e-300, "logit_bias": {3: 1e300}, "temperature": 1e-6},
        {"repetition_penalty": 1e300, "logit_bias": dict.fromkeys(range(VOCABULARY), -math.inf)},
        {"presence_penalty": 1e300, "frequency_penalty": -1e308},
        {"banned": [[token] for token in range(VOCABULARY)]},
    ],
)
def test_extreme_settings_give_a_token_and_finite_logprobs_and_hurt_nobody(extreme, processed, kernels):
    neighbour = ([1], [], [], {"logprobs": 3, "seed": 5})
    both = draw([neighbour, ([3], [4, 4], [], extreme | {"logprobs": 20})], processed=processed, kernels=kernels)
    assert both.read_logprobs()[0] == draw([neighbour], processed=processed, kernels=kernels).read_logprobs()[0]
    logprob = both.read_logprobs()[1]
    assert 0 <= both.token_ids[1] < VOCABULARY
    assert -9999 < logprob.logprob <= 0
    assert all(map(math.isfinite, logprob.top_logprobs))


@pytest.mark.parametrize("speculative", [None, "ngram"])
def test_a_request_with_no_token_left_fails_there_and_alone(speculative):
    dead_end = {"logit_bias": {7: 50.0}, "banned": [[*[7] * 30, token] for token in range(64)]}
    [[stuck], [other]] = Engine(speculative=speculative).together([([7] * 20, dead_end), ([3], {"ignore_eos": True})])
    assert (stuck.token_ids, len(other.token_ids)) == ([7] * 10, 24)
    assert "no token is left" in stuck.error
