"""Pauses, sleep and reloads as the scheduler and the workers see them, with a toy rank."""

import random

import pytest

from tailrace.ipc import client, commands
from tests.engine.scheduler.test_scheduling import body, records, tokens, toy
from tests.rig import OPERATOR_KEY

RELOAD = commands.ReloadWeights("/new", "stamp")
LONG = body(max_tokens=80)


def streaming(rig, fields=LONG, route="generate"):
    answer = rig.submit(route, fields)
    rig.run_until(lambda: len(answer.chunks) > 3)
    return answer


def begin(rig, command):
    """Without waiting for its result."""
    rig._post(b"client", b"router", client.ByOperator(7, OPERATOR_KEY, command))


@pytest.mark.parametrize("mode", ["abort", "wait"])
def test_a_pause_ends_or_awaits_open_requests_and_refuses_new_ones(mode):
    answer = streaming(rig := toy())
    assert rig.operate(commands.Pause(mode)).is_paused and not rig.scheduler.has_unfinished()
    assert rig.ask("generate", body()).status == 503
    rig.settle()
    assert answer.error.status == 503 if mode == "abort" else len(tokens(answer)) == 80
    assert not rig.operate(commands.Resume()).is_paused
    assert records(rig.ask("generate", body()))[-1]["cached_tokens"] == 0


@pytest.mark.parametrize("clears_cache", [False, True])
def test_a_pause_that_keeps_requests_changes_no_token(clears_cache):
    answer = streaming(rig := toy(steps_in_flight=2))
    rig.operate(commands.Pause("keep", clears_cache))
    num_tokens, queued = rig.scheduler.totals.generated_tokens, rig.submit("generate", LONG)
    rig.run(1000)
    assert rig.scheduler.totals.generated_tokens == num_tokens and bool(rig.rank.running) != clears_cache
    rig.operate(commands.Resume())
    rig.settle()
    assert tokens(answer) == tokens(queued) == tokens(toy().ask("generate", LONG))


@pytest.mark.parametrize("race", range(5))
def test_a_pause_waits_for_requests_that_it_overtook(race):
    rig = toy(race=race)
    answers = [rig.submit("generate", body()) for _ in range(8)]
    rig.operate(commands.Pause("wait"))
    assert rig.scheduler.totals.generated_tokens == 32
    rig.settle()
    assert {answer.status for answer in answers} == {200}


def test_a_pause_that_waits_fails_if_a_later_one_keeps_its_requests():
    streaming(rig := toy())
    results = []
    rig.router._replicas.run(commands.Pause("wait"), results.append)
    assert rig.operate(commands.Sleep(1, "keep")).is_sleeping and results[0].error_status == 409
    assert rig.operate(commands.Resume()).error_status == 409


def test_a_resume_answers_a_pause_that_is_still_waiting():
    streaming(rig := toy())
    results = []
    rig.router._replicas.run(commands.Pause("wait"), results.append)
    rig.operate(commands.Resume())
    assert [result.error_status for result in results] == [409]


def test_a_response_names_the_weights_that_wrote_it_through_the_death_of_its_worker():
    rig = toy(server_dev_mode=True)
    assert rig.ask("/v1/completions", body()).json()["weight_versions"] == ["0"]
    answer = streaming(rig, LONG | {"stream": True, "stream_options": {"include_usage": True}}, "/v1/completions")
    assert rig.operate(RELOAD).weight_version == "1"
    rig.operate(commands.Pause("keep"))
    rig.operate(commands.ReloadWeights("/newer", "stamp", "unused"))
    rig.operate(commands.ReloadWeights("/newest", "stamp", "step-9"))
    rig.kill_worker(*rig.workers)
    rig.add_worker()
    rig.operate(commands.Resume())
    rig.settle()
    first, *_, last = versions = answer.events()[-2]["weight_versions"]
    assert (first, last) == ("0", "step-9") and "unused" not in versions
    assert records(rig.ask("generate", body()))[-1]["weight_versions"] == ["step-9"]
    assert "weight_versions" not in toy().ask("/v1/completions", body()).json()


def test_a_reload_that_the_ranks_die_of_fails_and_is_not_tried_again():
    rig = toy()
    rig.replicas[0].rank_core.rebuild = lambda command: rig.replace_ranks()
    assert "died meanwhile" in rig.operate(RELOAD).error
    assert "weight_versions" not in records(rig.ask("generate", body()))[-1]


def test_it_wakes_when_both_parts_have_been_named():
    rig = toy()
    assert rig.operate(commands.Sleep(2)).is_sleeping and rig.ask("generate", body()).status == 503
    assert rig.operate(commands.WakeUp(["weights"])).is_sleeping and rig.operate(RELOAD).is_sleeping
    state = rig.operate(commands.WakeUp(["kv_cache"]))
    assert not state.is_sleeping and not state.is_paused and rig.ask("generate", body()).status == 200


def test_waking_does_not_end_a_pause_that_was_asked_for_meanwhile():
    (rig := toy()).operate(commands.Sleep(2))
    for command in commands.WakeUp(), commands.Pause("keep"):
        rig.scheduler.from_router(command)
    rig.scheduler.step(), rig.run(1000)
    state = rig.operate(commands.ReadEngineState())
    assert (state.is_sleeping, state.is_paused) == (False, True)


def test_an_engine_that_exchanges_kv_blocks_keeps_its_weights():
    assert "exchanges KV blocks" in toy(kv_transfer_port=1).operate(RELOAD).error


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_commands_and_deaths_loses_no_token_and_answers_every_command(seed):
    chance, rig = random.Random(seed), toy(num_blocks=20, budget=24, steps_in_flight=1 + seed % 2, race=seed)
    choices = [commands.Pause("keep", False), commands.Pause("keep"), commands.Resume(), commands.Sleep(1, "keep")]
    choices += [commands.WakeUp(), commands.WakeUp(["weights"]), RELOAD]
    answers, deaths = [], chance.sample(range(25), 2)
    for turn in range(25):
        begin(rig, chance.choice(choices))
        answers += [rig.submit("generate", body(max_tokens=12))] if turn % 3 == 0 else []
        rig.run(chance.randrange(30))
        if turn in deaths:
            rig.replace_ranks()
    for command in (commands.WakeUp(), commands.Resume()):
        rig.run(10_000)
        assert rig.operate(command).error is None
    rig.settle()
    assert [tokens(answer) for answer in answers] == [tokens(toy().ask("generate", body(max_tokens=12)))] * 9
    assert not rig.router._mailboxes._num_commands and not rig.rank.running
