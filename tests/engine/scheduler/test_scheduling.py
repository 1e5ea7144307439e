from functools import partial

import msgpack
import pytest

from tailrace.ipc.plans import Capacity
from tests.rig import Rig
from tests.toy_rank import ToyRank

PROMPT = list(range(260, 300))
POISON = 999


def toy(num_blocks=100, budget=100, steps_in_flight=1, max_drafts=0, **settings):
    capacity = Capacity(
        num_blocks=num_blocks, max_num_batched_tokens=budget, steps_in_flight=steps_in_flight, max_drafts=max_drafts
    )
    return Rig(capacity=capacity, rank=partial(ToyRank, capacity, poison=POISON), **settings)


def body(prompt=PROMPT, max_tokens=4, **more):
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": 1, **more}


def records(answer):
    unpacker = msgpack.Unpacker()
    unpacker.feed(answer.data)
    return list(unpacker)


def tokens(answer):
    return [token for record in records(answer) for token in record.get("token_ids", [])]


def num_computed(rig):
    return sum(sum(plan.num_tokens) for plan in rig.rank.plans)


def test_a_long_prompt_is_chunked_and_running_streams_get_a_token_in_every_step():
    rig = toy(budget=8)
    stream = rig.submit("generate", body([260], 50))
    rig.run_until(lambda: len(stream.chunks) > 2)
    rig.ask("generate", body(max_tokens=1))
    shared = [plan.num_tokens for plan in rig.rank.plans if len(plan.num_tokens) == 2]
    assert shared == [[1, 7]] * 5 + [[1, 5]]


@pytest.mark.parametrize(
    ("salts", "cached"), [((None, None), 32), (("a", "a"), 32), (("a", "b"), 0), ((None, "None"), 0)]
)
def test_a_prefix_is_reused_under_the_same_salt_alone(salts, cached):
    rig = toy()
    first, second = (rig.ask("generate", body(cache_salt=salt)) for salt in salts)
    assert records(second)[-1]["cached_tokens"] == cached
    assert tokens(first) == tokens(second)


def test_prompt_logprobs_bypass_the_prefix_cache():
    rig = toy(budget=7)
    rig.ask("generate", body())
    _, first, *_, usage = records(rig.ask("generate", body(prompt_logprobs=0)))
    assert (len(first["prompt_logprobs"]), usage["cached_tokens"]) == (len(PROMPT) - 1, 0)


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_the_prompts_full_blocks(caching):
    rig = toy(enable_prefix_caching=caching)
    rig.ask("generate", body(max_tokens=1, n=2, best_of=4))
    assert num_computed(rig) == 40 + 3 * 8
    assert records(rig.ask("generate", body()))[-1]["cached_tokens"] == (32 if caching else 0)


def test_preemption_changes_no_token():
    bodies = [body([260 + i] * 20, 40) for i in range(4)]
    rig = toy(num_blocks=6)
    answers = [rig.submit("generate", each) for each in bodies]
    rig.settle()
    assert rig.status().totals.preemptions
    assert list(map(tokens, answers)) == [tokens(toy().ask("generate", each)) for each in bodies]


def test_an_abort_during_prefill_frees_every_block():
    rig = toy(budget=4)
    answer = rig.submit("generate", body())
    rig.run_until(lambda: rig.rank.plans)
    rig.abort(0)
    rig.settle()
    assert (answer.error.status, rig.status().kv_blocks.free) == (499, 100)
    assert num_computed(rig) < len(PROMPT)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_drafts_at_the_context_limit_finish_with_length_and_stay_inside_it(steps_in_flight):
    rig = toy(num_blocks=4, max_drafts=7, steps_in_flight=steps_in_flight)
    answer = rig.ask("generate", body(max_tokens=1000))
    assert (len(tokens(answer)), records(answer)[-2]["finish_reason"]) == (64 - len(PROMPT), "length")
    assert rig.status().totals.preemptions == 0


def test_a_cache_smaller_than_the_context_shrinks_it():
    error = toy(num_blocks=2).ask("generate", body()).error
    assert error.status == 400 and "32 tokens" in error.message


def test_the_request_that_kills_ranks_fails_and_its_neighbours_do_not():
    rig = toy()
    neighbours = [rig.submit("generate", body([260 + i], 60)) for i in range(3)]
    rig.run_until(lambda: all(len(answer.chunks) > 3 for answer in neighbours))
    culprit = rig.submit("generate", body([POISON]))
    rig.settle()
    assert culprit.error.status == 500 and "crashed" in culprit.error.message
    assert rig.scheduler.ranks.incarnation == 3
    assert list(map(tokens, neighbours)) == [tokens(toy().ask("generate", body([260 + i], 60))) for i in range(3)]


@pytest.mark.parametrize("num_culprits", [1, 2])
def test_neighbours_of_prompts_that_crash_ranks_are_not_held_up_by_running_alone(num_culprits):
    rig = toy()
    neighbours = [rig.submit("generate", body([260 + i], 60)) for i in range(8)]
    rig.run_until(lambda: all(len(answer.chunks) > 3 for answer in neighbours))
    culprits = [rig.submit("generate", body([POISON, 260 + i])) for i in range(num_culprits)]
    rig.run_until(lambda: all(answer.ends for answer in culprits) and len(rig.rank.plans) > 2)
    assert [answer.error.status for answer in culprits] == [500] * num_culprits
    assert len(rig.rank.running) == len(neighbours)
    assert rig.scheduler.ranks.incarnation == 1 + 2 * num_culprits


def test_a_stream_outlives_many_crashes_if_it_gets_on_between_them():
    rig = toy()
    answer = rig.submit("generate", body(max_tokens=100, grammar={"kind": "regex", "text": ".*"}))
    for num_chunks in range(10, 90, 10):
        rig.run_until(lambda: len(answer.chunks) > num_chunks)  # noqa: B023
        rig.replace_ranks(has_crashed=True)
    rig.settle()
    assert tokens(answer) == tokens(toy().ask("generate", body(max_tokens=100)))


def test_crashes_far_apart_make_nobody_run_alone():
    rig = toy()
    answers = [rig.submit("generate", body(max_tokens=100)) for _ in range(2)]
    for num_chunks in (10, 40):
        rig.run_until(lambda: all(len(answer.chunks) > num_chunks for answer in answers))  # noqa: B023
        rig.replace_ranks(has_crashed=True)
        rig.run_until(
            lambda: rig.scheduler.ranks.incarnation == rig.replicas[0].incarnation and rig.scheduler.oldest_step
        )
        assert rig.scheduler.status().requests.running == 2


def test_a_stop_string_stops_the_scheduler_within_a_few_steps():
    rig = Rig([[[260], [284], *[[300]] * 1000], [[300]] * 200])
    rig.ask("generate", {"prompt": "Hi", "stop": [" and"], "seed": 0, "n": 2})
    assert 201 + 2 <= rig.status().totals.generated_tokens < 201 + 30


@pytest.mark.parametrize("room", [{"max_num_seqs": 8}, {"budget": 8}, {"num_blocks": 16}], ids=str)
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_request_whose_choices_fill_the_engine_makes_way_and_gets_the_same_tokens(room, steps_in_flight):
    rig, greedy = toy(steps_in_flight=steps_in_flight, **room), body([260], 30, n=32)
    large = rig.submit("generate", greedy)
    rig.run_until(lambda: len(large.chunks) > 5)
    num_steps = len(rig.rank.plans)
    assert len(tokens(rig.ask("generate", body([261], 2, n=2)))) == 4
    assert len(rig.rank.plans) - num_steps < 20
    rig.settle()
    assert sorted(tokens(large)) == sorted(tokens(toy().ask("generate", greedy)))


def test_requests_within_their_shares_are_served_as_they_came_and_never_preempted():
    rig = toy(max_num_seqs=8)
    for _ in range(6):
        rig.submit("generate", body([260], 20, n=2))
    rig.settle()
    leaders = [new.request_id for plan in rig.rank.plans for new in plan.started if not new.choice]
    assert (leaders, rig.status().totals.preemptions) == ([1, 2, 3, 4, 5, 6], 0)


def test_a_request_with_many_prompts_takes_turns_with_later_ones():
    rig = toy(budget=16)
    many = rig.submit("/v1/completions", {"prompt": [[260 + i] * 15 for i in range(400)], "max_tokens": 1})
    rig.run_until(lambda: rig.rank.plans)
    rig.ask("generate", body(max_tokens=1))
    assert not many.ends and len(rig.rank.plans) < 100


def test_the_samples_of_a_long_prompt_start_over_several_steps():
    rig = Rig([[[300]]], max_model_len=2**17)
    assert rig.ask("generate", body([260] * 100_000, 1, n=16)).error is None
    assert rig.status().totals.finished == {"length": 16} and next(rig.scheduler._batcher._step_ids) >= 4


def test_a_long_log_is_packed_and_is_read_whole_by_the_next_worker():
    rig, long = toy(), body([260], 200, n=4, logprobs=0, stream=True)
    answer = rig.submit("generate", long)
    rig.run_until(lambda: len(answer.chunks) > 600)
    [request] = rig.scheduler._event_logs
    assert len(request.log._entries) <= 256 < len(request.log)
    rig.kill_worker(next(iter(rig.workers)))
    rig.add_worker()
    rig.settle()
    assert records(answer)[1:] == records(toy().ask("generate", long))[1:]


def test_choices_that_take_many_steps_to_start_keep_no_later_request_waiting(monkeypatch):
    monkeypatch.setattr("tailrace.engine.scheduler.batcher._MAX_STARTED_TOKENS_PER_STEP", 1000)
    rig = Rig([[[300]]])
    large = rig.submit("generate", {"prompt": [300] * 1000, "n": 200, "max_tokens": 1})
    rig.run_until(lambda: rig.scheduler.totals.generated_tokens > 1)
    rig.ask("generate", {"prompt": [300], "max_tokens": 1})
    assert rig.scheduler.totals.generated_tokens < 50 and not large.ends
    rig.settle()
