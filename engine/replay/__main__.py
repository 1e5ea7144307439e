"""The replay rank's process."""

import gc
import time

from tailrace.engine.replay.player import Player
from tailrace.engine.replay.trace import read_trace
from tailrace.ipc import child, plans
from tailrace.ipc.control import Start
from tailrace.ipc.settings import TOKENS_PER_BLOCK
from tailrace.ipc.sockets import Link, Waiter

_ENDLESS = 2**31
_MAX_IDLE_BLOCKS = 4096


def main(start: Start, launcher: child.Launcher) -> None:
    settings = start.settings
    assert settings.replay is not None
    if not start.model.eos_token_ids:
        raise ValueError(f"replay ends each line with EOS, and {settings.model} names no EOS token")
    player = Player(read_trace(settings.replay), start.model.eos_token_ids[0])
    capacity = plans.Capacity(
        num_blocks=settings.kv_cache_tokens // TOKENS_PER_BLOCK if settings.kv_cache_tokens else _ENDLESS,
        max_num_batched_tokens=settings.max_num_batched_tokens or _ENDLESS,
        max_idle_blocks=_MAX_IDLE_BLOCKS,
        description=f"replaying {settings.replay}",
    )
    scheduler: Link[plans.ToRank] = Link(start.addresses.plans[0], plans.ToRank, start.name)
    scheduler.send(plans.RankHello(start.incarnation, start.index, capacity))
    waiter = Waiter(scheduler, launcher.fileno())
    gc.freeze()
    launcher.ready()
    while True:
        waiter.wait()
        list(launcher.receive())
        for message in scheduler.receive():
            if isinstance(message, plans.Plan):
                result = _run(player, message, settings.replay_step_ms / 1000)
                if start.index == 0:
                    scheduler.send(result)
            elif (
                isinstance(message, plans.CompileGrammar) and message.grammar is not None
            ):  # a trace is played as written
                scheduler.send(plans.GrammarCompiled(start.incarnation, message.request_id))


def _run(player: Player, plan: plans.Plan, least_seconds: float) -> plans.StepResult:
    due = time.monotonic() + least_seconds
    result = player.run(plan)
    if plan.sequence_ids and (left := due - time.monotonic()) > 0:
        time.sleep(left)
    return result


if __name__ == "__main__":
    child.run(main)
