"""Priorities, work in the background, and the limit on the wait in the queue."""

import pytest

from tailrace.ipc.client import HealthQuery
from tailrace.ipc.control import Roster
from tailrace.ipc.priority import BACKGROUND_HEADER, LIMIT, PRIORITY_HEADER
from tailrace.ipc.routes import ROUTES
from tests.engine.scheduler.test_scheduling import body, tokens, toy
from tests.lora.test_requests import CHAT, LMI
from tests.rig import Rig
from tests.weights.test_scheduling import streaming
from tests.workers.test_budget import COMPLETIONS, LONG, MIB, Paused

BACKGROUND = {BACKGROUND_HEADER: "1"}


def started(rig):
    """The first token of each prompt, in the order in which they were started."""
    return [new.token_ids[0] for plan in rig.rank.plans for new in plan.started]


def waiting(rig, count):
    rig.run_until(lambda: rig.scheduler.status().requests.waiting == count)


def test_the_queue_is_in_order_of_priority_and_then_of_arrival():
    rig = toy(max_num_seqs=1, scheduling_policy="priority")
    streaming(rig, body([260], 100, priority=-9))
    for first, priority in enumerate([2, 0, -1, 0, 2], 261):
        rig.submit("generate", body([first], priority=priority))
    rig.settle()
    assert started(rig) == [260, 263, 262, 264, 261, 265]


def test_a_batch_keeps_the_order_of_its_own_priorities_behind_all_live_requests():
    rig = toy(max_num_seqs=1, scheduling_policy="priority")
    streaming(rig, body([260], 100, priority=-9))
    for first, priority in enumerate([LIMIT - 1, 0, 1 - LIMIT], 261):
        rig.submit("generate", body([first], priority=priority), BACKGROUND)
    rig.submit("generate", body([264], priority=LIMIT - 1))
    rig.settle()
    assert started(rig) == [260, 264, 263, 262, 261]


def test_a_batch_that_fills_the_queue_keeps_no_live_request_out():
    rig = Paused(max_num_seqs=1, max_queued_requests=1)
    rig.router.from_launcher(Roster([], {}, has_started=True)), rig.settle()
    batch = [rig.submit("generate", body(), BACKGROUND) for _ in range(3)]
    assert rig.command(HealthQuery(0)).health == "ready"
    live = [rig.submit("generate", body()) for _ in range(3)]
    assert rig.command(HealthQuery(0)).health == "full"
    rig.resume(), rig.settle()
    assert [each.status for each in batch] == [each.status for each in live] == [200, 200, 429]


def test_a_batch_leaves_half_of_the_memory_to_live_requests():
    rig, batch = Paused(max_request_memory=MIB), []
    for _ in range(5):
        batch.append(rig.submit(COMPLETIONS, LONG[COMPLETIONS], BACKGROUND))
        rig.run_until(lambda: sum(not each.ends for each in batch) == len(list(rig.scheduler._event_logs)))
    live = rig.submit_and_wait(COMPLETIONS, LONG[COMPLETIONS])
    rig.resume(), rig.settle()
    assert (batch[0].status, batch[-1].status, live.status) == (200, 429, 200)
    assert rig.ask(COMPLETIONS, {"prompt": [" a" * 7000] * 2}, BACKGROUND).status == 200  # alone, it may take more


@pytest.mark.parametrize("limits", [{"max_num_seqs": 4}, {"num_blocks": 24}])
def test_work_in_the_background_makes_way_at_once_under_the_default_policy_and_loses_nothing(limits):
    rig, bodies = toy(budget=400, **limits), [body([260 + i] * 70, 25) for i in range(4)]
    batch = [rig.submit("generate", each, BACKGROUND) for each in bodies]
    rig.run_until(lambda: all(len(each.chunks) > 2 for each in batch))
    live = rig.submit("generate", body([300] * 70, 2, n=3))
    rig.run_until(lambda: live.ends)
    assert live.error is None and not any(each.ends for each in batch)
    rig.settle()
    assert list(map(tokens, batch)) == [tokens(toy().ask("generate", each)) for each in bodies]


def test_an_urgent_request_does_not_wait_for_a_long_prefill():
    rig = toy(budget=8, scheduling_policy="priority")
    long = rig.submit("generate", body([260] * 800))
    rig.run_until(lambda: rig.rank.plans)
    assert rig.ask("generate", body([300] * 20, priority=-1)).error is None and len(rig.rank.plans) < 40
    rig.settle()
    assert tokens(long) == tokens(toy().ask("generate", body([260] * 800))) and not rig.scheduler.totals.preemptions


def test_when_the_cache_runs_out_the_least_urgent_is_preempted_though_it_be_the_oldest():
    rig = toy(num_blocks=8, scheduling_policy="priority")
    streaming(rig, body([260] * 20, 90, priority=1))
    rig.ask("generate", body([300] * 20, 90))
    rig.settle()
    assert started(rig)[:2] == [260, 300] and set(started(rig)[2:]) == {260}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", CHAT),
        ("/invocations", LMI),
        ("generate", {"prompt": "Hi"}),
    ],
)
def test_every_route_honours_a_priority_or_refuses_it_by_name(route, fields):
    rig, seen = Rig(scheduling_policy="priority"), []
    watch, rig.scheduler._queue_limit.watch = seen.append, lambda request: watch(request.priority)
    for given, headers in (-3, {}), ("4", {}), (5.0, {}), (-3, {PRIORITY_HEADER: "0"}):
        assert rig.ask(route, fields | {"priority": given}, headers).error is None
    assert seen == [-3, 4, 5, 0] and PRIORITY_HEADER in ROUTES[route].headers
    assert PRIORITY_HEADER in rig.ask(route, fields, {PRIORITY_HEADER: "high"}).error.message
    for refused in Rig().ask(route, fields | {"priority": 1}), rig.ask(route, fields | {"priority": 0.5}):
        assert 400 <= refused.status < 500 and "priority" in refused.error.message
    assert Rig().ask(route, fields | {"priority": 0}, {PRIORITY_HEADER: "1"}).error is None


def test_a_request_that_waits_too_long_gets_a_status_and_one_that_has_begun_or_is_in_the_background_waits_on():
    rig = toy(max_num_seqs=1, max_queue_time=5, scheduling_policy="priority")
    preempted = streaming(rig, body(max_tokens=30))
    urgent = streaming(rig, body(max_tokens=100, priority=-1))
    late, patient = rig.submit("generate", body()), rig.submit("generate", body(), BACKGROUND)
    waiting(rig, 3)
    rig.scheduler.set_time(6)
    rig.settle()
    assert late.status == 429 and "--max-queue-time" in late.error.message
    assert [each.error for each in (preempted, urgent, patient)] == [None] * 3


def test_the_limit_holds_while_no_replica_serves():
    rig = toy(max_queue_time=1e-9)
    rig.kill_scheduler(), rig.run(100)
    late, patient = rig.submit("generate", body()), rig.submit("generate", body(), BACKGROUND)
    rig.run(100), rig.router.beat(), rig.router.flush(), rig.start()
    rig.settle()
    assert (late.status, patient.status) == (429, 200)
