"""Streams and the operator's commands when a replica's ranks or its scheduler die, with every core in memory."""

import random

import pytest
from msgspec.structs import replace

from tailrace import Formatter
from tailrace.ipc import client, commands, control
from tailrace.ipc.kv_events import Cleared
from tests.engine.scheduler.test_scheduling import POISON, body, records, tokens, toy
from tests.lora.test_requests import with_adapters
from tests.rig import Rig
from tests.weights.test_scheduling import RELOAD, begin, streaming

LONG = body(max_tokens=60)
DEATHS = pytest.mark.parametrize("kill", [Rig.kill_ranks, Rig.kill_scheduler])
WAITS = pytest.mark.parametrize("command", [commands.Pause("wait"), commands.Sleep(1, "wait")])


def health(rig):
    rig.router.from_launcher(control.Roster([], {}, has_started=True))
    return rig.command(client.HealthQuery(0)).health


def quiet(rig):
    rig.run(100_000)


def give(rig, command):
    """Returns the list that its result is added to."""
    rig.router._replicas.run(command, (results := []).append)
    rig.router.flush()
    return results


@DEATHS
@pytest.mark.parametrize("more", [{}, {"n": 3, "logprobs": 0}, {"grammar": {"kind": "regex", "text": ".*"}}])
def test_a_stream_goes_on_at_another_replica_while_its_own_stays_down(kill, more):
    answer = streaming(rig := toy(data_parallel_size=2, max_drafts=3), LONG | more)
    kill(rig, 0)
    rig.settle()
    assert sorted(tokens(answer)) == sorted(tokens(toy().ask("generate", LONG | more)))
    status = rig.status()
    assert ([each.health for each in status.replicas], health(rig)) == (["recovering", "ready"], "ready")
    assert status.totals.finished == {"length": more.get("n", 1)} and not any(status.records.values())


@DEATHS
def test_with_every_replica_down_requests_wait_for_the_first_to_return(kill):
    answers = [streaming(rig := toy(data_parallel_size=2), LONG)]
    kill(rig, 0), kill(rig, 1), quiet(rig)
    answers.append(rig.submit("generate", LONG))
    quiet(rig)
    assert (health(rig), rig.status().requests.waiting) == ("recovering", 2)
    rig.start(1)
    rig.settle()
    assert list(map(tokens, answers)) == [tokens(toy().ask("generate", LONG))] * 2


def test_a_request_with_no_seed_keeps_the_one_that_it_was_given():
    answer = streaming(rig := toy(), LONG | {"seed": None})
    rig.replace_scheduler()
    rig.settle()
    assert tokens(answer) == tokens(toy().ask("generate", LONG | {"seed": records(answer)[0]["seed"]}))


def test_a_choice_that_met_its_stop_string_is_not_taken_up_again():
    text = "".join(each.get("text", "") for each in records(toy().ask("generate", LONG)))
    answer = streaming(rig := toy(), LONG | {"n": 2, "stop": [text[:12]]})
    rig.run_until(lambda: rig.scheduler.totals.finished)
    rig.replace_scheduler()
    rig.settle()
    assert answer.error is None and {new.choice for plan in rig.rank.plans for new in plan.started} == {1}


def test_a_plugin_that_changes_its_token_ids_does_not_change_the_log():
    class Greedy(Formatter):
        name = "greedy"

        def format(self, delta):
            return f"{delta.token_ids.pop()} "

    fields, rig = LONG | {"output_formatter": "greedy", "stream": True}, toy(plugins=[Greedy])
    expected, answer = rig.ask("/v1/completions", fields).data, streaming(rig, fields, "/v1/completions")
    rig.replace_scheduler()
    rig.settle()
    assert answer.data == expected


def test_the_log_is_handed_back_and_forth_as_workers_and_schedulers_die_in_turn():
    answer = streaming(rig := toy(), LONG)
    for turn in range(6):
        rig.replace_scheduler() if turn % 2 else (rig.kill_worker(*rig.workers), rig.add_worker())
        rig.run_until(lambda: len(answer.chunks) > 12 + 8 * turn)  # noqa: B023
    rig.settle()
    assert tokens(answer) == tokens(toy().ask("generate", LONG))


def test_if_both_die_at_once_a_stream_ends_with_the_cause_and_a_whole_response_starts_again():
    rig, route = toy(), "/v1/completions"
    whole, stream = rig.submit(route, LONG), streaming(rig, LONG | {"stream": True}, route)
    rig.kill_worker(*rig.workers), rig.replace_scheduler(), rig.add_worker()
    rig.settle()
    assert "died together" in stream.events()[-1]["error"]["message"]
    assert whole.json()["choices"] == toy().ask(route, LONG).json()["choices"]


def test_a_stream_whose_worker_has_just_died_is_not_taken_from_the_scheduler_that_has_its_log():
    answer = streaming(rig := toy(data_parallel_size=2), LONG)
    rig.kill_worker(*rig.workers), quiet(rig), rig.kill_ranks(0), quiet(rig)
    rig.add_worker(), rig.start(0)
    rig.settle()
    assert tokens(answer) == tokens(toy().ask("generate", LONG))


def test_a_request_that_kills_ranks_is_found_out_without_going_round_the_replicas():
    rig = toy(data_parallel_size=4)
    neighbours = [streaming(rig, body([260 + i], 60)) for i in range(4)]
    culprit = rig.submit("generate", body([POISON]))
    rig.settle()
    assert culprit.error.status == 500 and sum(each.incarnation > 0 for each in rig.replicas) == 2
    assert list(map(tokens, neighbours)) == [tokens(toy().ask("generate", body([260 + i], 60))) for i in range(4)]
    assert [found.has_crashed_elsewhere for found in rig.to_launcher] == [True]


@pytest.mark.parametrize("num_replicas", [1, 2])
def test_kills_in_quick_succession_fail_nobody_and_make_nobody_run_alone(num_replicas):
    rig, chance = toy(data_parallel_size=num_replicas), random.Random(0)
    answers = [streaming(rig, body([260 + i], 100)) for i in range(4)]
    for _ in range(20):
        busy = max(range(num_replicas), key=lambda index: rig.replicas[index].scheduler.status().requests.running)
        chance.choice([rig.replace_ranks, rig.replace_ranks, rig.replace_scheduler])(busy)
        rig.run_until(lambda: sum(len(each.rank.running) for each in rig.replicas) == len(answers))
        assert not any(each.scheduler._crash_isolation.suspects for each in rig.replicas)
    rig.settle()
    assert list(map(tokens, answers)) == [tokens(toy().ask("generate", body([260 + i], 100))) for i in range(4)]


@pytest.mark.parametrize(("has_crashed", "status"), [(True, 500), (False, None)])
def test_a_request_is_given_up_at_the_third_crash_of_its_scheduler_but_never_for_kills(has_crashed, status):
    answer = streaming(rig := toy(), LONG)
    for turn in range(3):
        rig.run_until(lambda: len(answer.chunks) > 10 * turn)  # noqa: B023
        rig.kill_scheduler(has_crashed=has_crashed), quiet(rig), rig.start()
    rig.settle()
    assert (answer.error and answer.error.status) == status


def test_counters_do_not_fall_when_a_scheduler_dies():
    (rig := toy()).ask("generate", body())
    rig.status(), rig.kill_scheduler(), quiet(rig)
    assert rig.status().totals.generated_tokens == 4
    rig.start(), rig.ask("generate", body())
    status = rig.status()
    assert (status.totals.generated_tokens, sum(status.latencies["whole"].counts)) == (8, 2)


def test_a_cursor_into_a_dead_schedulers_kv_events_gets_everything_afresh():
    (rig := toy(grpc_port=1)).ask("generate", body())
    cursor = rig.command(commands.ReadKvEvents()).cursor
    assert rig.command(commands.ReadKvEvents(cursor)).changes == []
    rig.replace_scheduler(), rig.ask("generate", body())
    assert rig.command(commands.ReadKvEvents(cursor)).changes[0] == Cleared()


def test_a_new_scheduler_has_the_adapters_weights_and_pause_of_the_old():
    rig = with_adapters("moss", "fern", "reed")
    for command in (commands.UnloadAdapter("moss"), RELOAD, RELOAD, commands.Sleep(1, "keep")):
        assert rig.operate(command).error is None
    before = rig.operate(commands.ReadEngineState())
    rig.replace_scheduler(), quiet(rig)
    assert rig.operate(commands.ReadEngineState()) == before and before.is_sleeping
    assert set(rig.scheduler._adapters._by_name) == {"fern", "reed"}
    rig.operate(commands.WakeUp())
    assert rig.ask("generate", body(adapter="fern")).error is None and rig.operate(RELOAD).weight_version == "3"


@pytest.mark.parametrize(("kill", "status"), [(Rig.kill_ranks, None), (Rig.kill_scheduler, 503)])
def test_a_stream_never_goes_on_with_the_adapter_that_replaced_its_own(kill, status):
    answer = streaming(rig := with_adapters("fern", data_parallel_size=2), LONG | {"adapter": "fern"})
    rig.operate(commands.LoadAdapter("fern", "/newer", replaces=True))
    kill(rig, 0), quiet(rig), rig.start(0)
    rig.settle()
    assert (answer.error and answer.error.status) == status and not rig.replicas[1].rank.plans


def test_a_reload_waits_for_a_replica_that_is_restarting_and_not_for_one_that_is_retired():
    rig = toy(data_parallel_size=3)
    rig.kill_scheduler(1), rig.kill_scheduler(2), quiet(rig)
    assert rig.operate(commands.Pause("keep")).is_paused
    begin(rig, RELOAD), rig.start(1), quiet(rig)
    assert rig.router._mailboxes._num_commands
    rig.router.from_launcher(control.Roster([], {}, has_started=True, retired=[2])), rig.router.flush()
    assert not rig.router._mailboxes._num_commands and rig.replicas[1].scheduler._batcher.weight_version == "1"
    assert [each.health for each in rig.status().replicas] == ["ready", "ready", "failed"]


def test_a_replica_that_cannot_load_what_the_others_did_serves_no_more_until_it_has():
    rig = toy(data_parallel_size=2)

    def refuse():
        core = rig.replicas[0].rank_core
        core.rebuild = lambda command: core.answer(command.id, "no such file" if command.weights else None)

    refuse()
    assert rig.operate(RELOAD).weight_version == "1"
    rig.start(0), refuse(), quiet(rig)
    assert [("no such file" in each.cause, each.replica) for each in rig.to_launcher] == [(True, 0)] * 2
    rig.ask("generate", body())
    rig.start(0), quiet(rig)
    assert [each.totals.generated_tokens for each in rig.status().replicas] == [0, 4]
    assert rig.scheduler._batcher.weight_version == "1"


def test_a_replica_with_room_for_less_than_the_context_is_not_used():
    rig = toy(data_parallel_size=2)
    rig.capacity = replace(rig.capacity, num_blocks=50)
    rig.replace_scheduler(1), quiet(rig)
    assert "too little memory" in rig.to_launcher[0].cause and health(rig) == "ready"


@DEATHS
@WAITS
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_pause_that_waits_outlasts_a_death_and_answers_when_its_requests_have_ended(kill, command, size, comes_first):
    answer = streaming(rig := toy(data_parallel_size=size), LONG)
    results = give(rig, command) if comes_first else None
    kill(rig, 0)
    if size == 1:
        quiet(rig)
    results = results if comes_first else give(rig, command)
    late = rig.submit("generate", body())
    if size == 1:
        quiet(rig), rig.start()
    rig.run_until(lambda: results or answer.ends)
    assert len(tokens(answer)) == 60
    rig.start(), rig.settle()
    assert [result.error for result in results] == [None]
    assert states(rig) == {(True, isinstance(command, commands.Sleep))}
    assert late.status == 503


@WAITS
def test_a_pause_that_waits_lets_a_request_finish_that_has_no_replica_yet(command):
    rig = toy(data_parallel_size=2)
    rig.kill_worker(*rig.workers), quiet(rig)
    early = rig.submit("generate", LONG)
    quiet(rig)
    results, late = give(rig, command), rig.submit("generate", LONG)
    quiet(rig)
    assert not results
    rig.add_worker(), rig.settle()
    assert (results[0].error, len(tokens(early)), late.status) == (None, 60, 503)


def test_a_sleep_that_is_overtaken_while_it_waits_puts_no_replica_to_sleep():
    streaming(rig := toy(data_parallel_size=2), LONG)
    results = give(rig, commands.Sleep(1, "wait"))
    rig.run(30), rig.operate(commands.Pause("keep")), rig.replace_scheduler(1), quiet(rig)
    assert results[0].error_status == 409
    assert not any(each.scheduler._maintenance._rebuilds.sleep_level for each in rig.replicas)


def states(rig):
    """Whether each replica is paused, and whether it sleeps."""
    results = []
    for replica in rig.replicas:
        replica.scheduler._maintenance.run(commands.ReadEngineState(), results.append)
    return {(each.is_paused, each.is_sleeping) for each in results}


def die_at_next_rebuild(rig, index):
    rig.replicas[index].rank_core.rebuild = lambda command: rig.replace_ranks(index)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("command", [commands.Sleep(2), commands.Sleep(1, "wait")])
def test_a_sleep_outlasts_ranks_that_die_of_it_even_while_a_new_scheduler_catches_up(command, size):
    rig = toy(data_parallel_size=size)
    for index in range(size):
        die_at_next_rebuild(rig, index)
    assert rig.operate(command).error is None and states(rig) == {(True, True)}
    rig.replace_scheduler(), die_at_next_rebuild(rig, 0), quiet(rig)
    assert states(rig) == {(True, True)}
    assert rig.operate(commands.WakeUp()).error is None and states(rig) == {(False, False)}


@pytest.mark.parametrize("size", [1, 2])
def test_a_new_scheduler_does_not_wake_an_engine_that_had_failed_to(size):
    (rig := toy(data_parallel_size=size)).operate(commands.Sleep(2))
    for index in range(size):
        die_at_next_rebuild(rig, index)
    assert "cannot wake" in rig.operate(commands.WakeUp()).error
    rig.replace_scheduler(), quiet(rig)
    assert states(rig) == {(True, True)}
    assert rig.operate(commands.WakeUp(["weights"])).error is None and states(rig) == {(True, True)}
    assert rig.operate(commands.WakeUp(["kv_cache"])).error is None and states(rig) == {(False, False)}


def test_a_worker_does_not_blame_the_network_while_its_requests_wait_for_a_new_scheduler():
    streaming(rig := toy(), LONG)
    [worker] = rig.workers.values()
    assert len(list(worker.placements())) == 1
    rig.kill_scheduler(), quiet(rig)
    assert not list(worker.placements())


def test_unloading_an_adapter_does_not_fail_the_replica_that_is_restarting():
    rig = with_adapters("fern", data_parallel_size=2)
    rig.kill_scheduler(1), quiet(rig)
    results = give(rig, commands.UnloadAdapter("fern"))
    quiet(rig), rig.start(1), quiet(rig)
    assert results[0].folders == {} and not rig.to_launcher


def test_a_reload_that_succeeds_late_does_not_outlive_the_one_that_followed_it():
    rig = toy(data_parallel_size=2)
    core, first = rig.replicas[0].rank_core, commands.ReloadWeights("/first", "stamp")
    core.rebuild = lambda new: core.answer(new.id, "full" if new.weights and new.weights.folder == "/first" else None)
    rig.kill_scheduler(1), quiet(rig)
    give(rig, first), give(rig, RELOAD), quiet(rig)
    rig.start(1), quiet(rig), rig.start(0), quiet(rig)
    assert [each.scheduler._maintenance._rebuilds._weights.folder for each in rig.replicas] == [RELOAD.folder] * 2
    assert len({each.scheduler._batcher.weight_version for each in rig.replicas}) == 1


@pytest.mark.parametrize("seed", range(20))
def test_after_any_commands_and_deaths_every_replica_is_in_one_state(seed):
    chance, rig = random.Random(seed), toy(data_parallel_size=2, enable_lora=True, race=seed)
    choices = [commands.Pause("keep"), commands.Resume(), commands.Sleep(1, "keep"), commands.WakeUp(), RELOAD]
    choices += [commands.LoadAdapter(name, "/folder", replaces=True) for name in "ab"] + [commands.UnloadAdapter("a")]
    choices += [commands.Pause("wait"), commands.Sleep(1, "wait")]
    answer = rig.submit("generate", LONG)
    for _ in range(20):
        begin(rig, chance.choice(choices))
        rig.run(chance.randrange(40))
        (rig.kill_scheduler if chance.random() < 0.2 else rig.start)(chance.randrange(2))
    for _ in range(3):
        rig.start(0), rig.start(1), quiet(rig)

    def state(scheduler):
        adapters = {name: each.id for name, each in scheduler._adapters._by_name.items()}
        mode, rebuilds = scheduler._maintenance._mode, scheduler._maintenance._rebuilds
        return adapters, scheduler._batcher.weight_version, rebuilds._weights, rebuilds.sleep_level, mode

    assert state(rig.replicas[0].scheduler) == state(rig.replicas[1].scheduler)
    for command in (commands.WakeUp(), commands.Resume()):
        results = give(rig, command)
        rig.run_until(results.__len__)
        assert results[0].error is None
    rig.settle()
    assert tokens(answer) == tokens(toy().ask("generate", LONG)) and not rig.router._mailboxes._num_commands
