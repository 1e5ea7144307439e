"""When something that keeps dying is started again, and when it is given up."""

from tailrace.ipc.control import CulpritFound
from tailrace.ipc.settings import Settings
from tailrace.launcher.backoff import Backoff
from tailrace.launcher.replica import plan_replicas, refund_crashes


def restarts(backoff, seconds_ready, seconds_loading=0, after=lambda number: None):
    """How many it is granted, up to 100, if each life is like this."""
    now = 0
    for number in range(100):
        backoff.note_ready(now := now + seconds_loading)
        if backoff.next_wait(now := now + seconds_ready) is None:
            return number
        after(number)
    return 100


def test_failures_add_up_however_long_each_reload_takes():
    assert restarts(Backoff(5), seconds_ready=130, seconds_loading=3000) == 5


def test_a_healthy_spell_wipes_the_count():
    assert restarts(Backoff(1), seconds_ready=601) == 100


def test_the_wait_doubles_only_while_it_fails_to_start():
    backoff = Backoff(20)
    assert [backoff.next_wait(0) for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    backoff.note_ready(0)
    assert [backoff.next_wait(1), backoff.next_wait(2)] == [0, 0.5]


def test_requests_that_crash_the_ranks_cost_no_restarts_unless_no_request_is_ever_served():
    def with_culprits(has_served):
        backoff = Backoff(5)
        return restarts(backoff, 1, after=lambda number: number % 3 == 2 and backoff.refund(3, has_served=has_served))

    assert (with_culprits(True), with_culprits(False)) == (100, 20)


def test_a_culprit_that_moved_costs_neither_of_its_replicas_a_restart():
    replicas = plan_replicas(Settings(model="m", data_parallel_size=3, max_restarts=2))
    for now in range(10):
        assert None not in [replicas[index].backoff.next_wait(now) for index in (2, 0, 0)]
        refund_crashes(replicas, replicas[0], CulpritFound(has_served=True, has_crashed_elsewhere=True))
