"""The replay rank's process."""

import gc
import time
from collections.abc import Callable

from tailrace.engine.rank_core import RankCore
from tailrace.engine.replay.player import Player
from tailrace.engine.replay.trace import read_trace
from tailrace.ipc import child, plans
from tailrace.ipc.control import Start
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.sockets import Link, Waiter

_ENDLESS = 2**31
_MAX_IDLE_BLOCKS = 4096


class ReplayRank(RankCore):
    """Answers each plan from the trace, taking at least `--replay-step-ms` over it."""

    def __init__(self, start: Start, player: Player, send: Callable[[object], object]) -> None:
        super().__init__(start.incarnation, start.index, send)
        self._player = player
        self._step_seconds = start.settings.replay_step_ms / 1000

    def run_plan(self, plan: plans.Plan) -> None:
        due = time.monotonic() + self._step_seconds
        result = self._player.run(plan)
        if plan.sequence_ids and (left := due - time.monotonic()) > 0:
            time.sleep(left)
        self.report(result)

    def compile_grammar(self, command: plans.CompileGrammar) -> None:
        self.answer(command.id)  # a trace is played as it was written, whatever the grammar allows


def main(start: Start, launcher: child.Launcher) -> None:
    settings = start.settings
    assert settings.replay is not None
    if not start.model.eos_token_ids:
        raise ValueError(f"replay ends each line with EOS, and {settings.model} names no EOS token")
    player = Player(read_trace(settings.replay), start.model.eos_token_ids[0])
    capacity = plans.Capacity(
        num_blocks=settings.kv_cache_tokens // TOKENS_PER_BLOCK if settings.kv_cache_tokens else _ENDLESS,
        max_num_batched_tokens=settings.max_num_batched_tokens or _ENDLESS,
        max_idle_blocks=None if settings.kv_cache_tokens else _MAX_IDLE_BLOCKS,
        description=f"replaying {settings.replay}",
    )
    scheduler: Link[plans.ToRank] = Link(start.addresses.plans[0], plans.ToRank, start.name)
    core = ReplayRank(start, player, scheduler.send)
    core.greet(capacity)
    waiter = Waiter(scheduler, launcher.fileno())
    gc.freeze()
    launcher.ready()
    while True:
        waiter.wait()
        list(launcher.receive())
        for message in scheduler.receive():
            core.handle(message)


if __name__ == "__main__":
    child.run(main)
