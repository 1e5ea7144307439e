"""After how many of the launcher's ticks a child is given up."""

from types import SimpleNamespace

import pytest

from tailrace.launcher.liveness import is_stuck


def ticks_until_stuck(role, *, num_start_ticks=10, is_suspended=False, **state):
    child = SimpleNamespace(role=role, is_ready=True, is_importing=False, num_silent_ticks=0, num_suspended_ticks=0)
    vars(child).update(state, is_suspended=lambda: is_suspended)
    return next((tick for tick in range(1000) if is_stuck(child, num_start_ticks)), None)


@pytest.mark.parametrize(
    ("role", "state", "ticks"),
    [
        ("worker", {}, 6),
        ("gateway", {}, 15),
        ("scheduler", {}, 30),
        ("router", {}, 30),
        ("rank", {}, None),
        ("rank", {"is_suspended": True}, 6),
        ("rank", {"is_ready": False}, 150),
        ("rank", {"is_ready": False, "num_start_ticks": None}, None),
        ("rank", {"is_ready": False, "num_start_ticks": None, "is_suspended": True}, 6),
        ("worker", {"is_importing": True}, 150),
        ("worker", {"is_importing": True, "is_suspended": True}, 6),
    ],
)
def test_a_silent_child_is_waited_for_as_long_as_its_work_may_take(role, state, ticks):
    assert ticks_until_stuck(role, **state) == ticks
