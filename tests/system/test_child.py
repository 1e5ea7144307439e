"""What the launcher makes of a real child's death."""

import asyncio
import os
import signal

import pytest

from tailrace.launcher import child


@pytest.mark.parametrize(
    ("how", "num_oom_kills", "reason"),
    [(signal.SIGKILL, 0, "was killed"), (signal.SIGKILL, 1, "for want of memory"), (signal.SIGALRM, 0, "Alarm clock")],
)
def test_a_kill_counts_as_a_crash_only_if_the_host_ran_out_of_memory(monkeypatch, how, num_oom_kills, reason):
    before = child.count_oom_kills()

    async def die():
        process, death = child.LocalChild("worker", 0, "tailrace.workers"), asyncio.Future()
        process.is_ready = True
        process.watch(lambda *_: None, death.set_result)
        monkeypatch.setattr(child, "count_oom_kills", lambda: before + num_oom_kills)
        os.kill(process.pid, how)
        return await asyncio.wait_for(death, 20)

    dead = asyncio.run(die())
    assert dead.exit_reason().endswith(reason)
    assert dead.was_killed_from_outside == (reason == "was killed")
