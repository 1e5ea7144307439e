"""Which replica a request goes to."""

from array import array

import pytest

from tailrace.ipc.event_log import Submit
from tailrace.ipc.generation import Image, Prompt, Sampling
from tailrace.ipc.pool import RoutingInfo
from tailrace.workers.prefixes import hash_prefixes, prefix_lengths
from tailrace.workers.router.balancer import Balancer
from tests.engine.scheduler.test_scheduling import body, records, tokens, toy

SYSTEM = list(range(2000))


def prefixes(token_ids, images=(), **fields):
    return hash_prefixes(Submit(0, 0, [Prompt(array("i", token_ids), list(images))], 1, Sampling(), **fields))


class Two:
    def __init__(self):
        self.balancer, self.places = Balancer(2), []

    def send(self, token_ids, n=1, among=(0, 1), is_background=False):
        routing = RoutingInfo(len(self.places) + 1, n, prefixes(token_ids), is_background)
        self.places.append(replica := self.balancer.choose(routing, among))
        self.balancer.add(routing, replica)
        return replica

    def end_last(self):
        self.balancer.remove(len(self.places), self.places[-1])


@pytest.mark.parametrize("length", [16, 17, 100, 5000, 131_072])
def test_a_prompt_is_known_to_within_a_sixteenth_by_few_hashes(length):
    lengths = list(prefix_lengths(length))
    assert length * 15 / 16 <= lengths[-1] <= length and len(lengths) <= 209
    assert prefixes(range(length + 50))[: len(lengths)] == prefixes(range(length))


def test_what_the_prefix_cache_tells_apart_has_other_hashes():
    plain, image = prefixes(SYSTEM), Image(b"digest", [100, 101], {})
    assert not set(plain) & {*prefixes(SYSTEM, cache_salt="a"), *prefixes(SYSTEM, adapter="a")}
    assert sum(a == b for a, b in zip(plain, prefixes(SYSTEM, [image]), strict=True)) == len(prefixes(SYSTEM[:100]))


def test_unrelated_prompts_take_turns_and_count_by_their_choices():
    two = Two()
    assert [two.send([each] * 50) for each in range(4)] == [0, 1, 0, 1]
    assert [two.send([10 + each] * 50, n) for each, n in enumerate([3, 1, 1, 1, 1])] == [0, 1, 1, 1, 0]


def test_work_in_the_background_does_not_crowd_live_requests_onto_one_replica():
    two = Two()
    two.send([1] * 50, 100, among=[0], is_background=True)
    assert [two.send([10 + each] * 50) for each in range(4)] == [1, 0, 1, 0]
    assert two.send([2] * 50, is_background=True) == 1


@pytest.mark.parametrize("first_turn", [list(range(20)), SYSTEM])
@pytest.mark.parametrize(("num_others", "expected"), [(0, 0), (8, 0), (9, 1)])
def test_a_conversation_returns_unless_its_replica_is_much_busier(first_turn, num_others, expected):
    two = Two()
    two.send(first_turn), two.end_last()
    two.send([7] * 50, num_others, among=[0])
    assert two.send([*first_turn, *[9] * 300]) == expected


def test_a_system_prompt_that_many_share_at_once_is_spread():
    two = Two()
    assert [two.send([*SYSTEM, *[each] * 30]) for each in range(6)] == [0, 1] * 3


def test_conversations_find_their_whole_history_cached_and_use_every_replica():
    rig = toy(data_parallel_size=3)
    prompts = [[260 + each] * 40 for each in range(6)]
    for turn in range(3):
        answers = [rig.submit("generate", body(prompt, 20)) for prompt in prompts]
        rig.settle()
        for prompt, answer in zip(prompts, answers, strict=True):
            assert not turn or records(answer)[-1]["cached_tokens"] >= len(prompt) - 5 - 16
            prompt += [*tokens(answer), *[300] * 5]
    status = rig.status()
    assert [replica.totals.generated_tokens for replica in status.replicas] == [120] * 3
    assert (status.totals.generated_tokens, status.totals.finished, status.kv_blocks.total) == (
        360,
        {"length": 18},
        300,
    )
