"""Several endings of one context, each scored with the logprobs of its whole prompt."""

import random

import pytest

from tailrace.ipc import commands
from tests.engine.scheduler.test_scheduling import body, num_computed, records, toy

CONTEXT = [260 + i % 70 for i in range(400)]


def scoring(prompt, num_top=0):
    return body(prompt, max_tokens=1, prompt_logprobs=num_top)


def scores(answer):
    [found] = [record["prompt_logprobs"] for record in records(answer) if "prompt_logprobs" in record]
    return found


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("budget", [50, 2000])
def test_the_context_is_computed_once(at_once, budget):
    rig, prompts = toy(num_blocks=200, budget=budget), [[*CONTEXT, *[300 + i] * 5] for i in range(4)]
    answers = [(rig.submit if at_once else rig.ask)("generate", scoring(prompt)) for prompt in prompts]
    rig.settle()
    assert list(map(scores, answers)) == [scores(toy().ask("generate", scoring(prompt))) for prompt in prompts]
    assert num_computed(rig) == 405 + 3 * (16 + 5)


@pytest.mark.parametrize("seed", range(5))
def test_logprobs_are_the_same_wherever_prompts_fork_and_end(seed):
    chance = random.Random(seed)
    rig = toy(num_blocks=12, budget=chance.choice([7, 16, 100]), steps_in_flight=1 + seed % 2, race=seed)
    lengths = [1, 15, 16, 17, 31, 32, 33, 48, 64, 65, 100]
    prompts = [CONTEXT[: chance.choice(lengths)] + [329] * chance.choice([0, 1, 16]) for _ in range(12)]
    answers = [rig.submit("generate", scoring(prompt)) for prompt in prompts]
    rig.settle()
    uncached = toy(enable_prefix_caching=False)
    assert list(map(scores, answers)) == [scores(uncached.ask("generate", scoring(prompt))) for prompt in prompts]


def test_nothing_is_reused_with_other_top_logprobs_another_salt_or_after_a_reset():
    (rig := toy()).ask("generate", scoring(CONTEXT))
    rig.ask("generate", scoring(CONTEXT, num_top=2)), rig.ask("generate", scoring(CONTEXT) | {"cache_salt": "a"})
    rig.operate(commands.ResetPrefixCache()), rig.ask("generate", body(CONTEXT, 1))
    rig.ask("generate", scoring(CONTEXT))
    assert num_computed(rig) == 5 * 400
