"""Gives each command to every replica, and gathers their results.

Replicas never serve different weights or adapters for longer than a command takes: one that fails where another has
succeeded is started afresh, and serves again only once it has caught up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import TypeGuard

from msgspec.structs import replace

from tailrace.ipc import commands
from tailrace.ipc.commands import Result, SchedulerCommand
from tailrace.workers.router.replica import Replica
from tailrace.workers.router.standing import Standing

Results = dict[int, Result]  # by replica
# These wait for a replica that is being restarted, since the operator may delete the folder once they are answered.
_ChangesFiles = commands.LoadAdapter | commands.UnloadAdapter | commands.ReloadWeights
_OVERTAKEN = 409  # by a later command, which every replica gets


@dataclass
class _Pending:
    command: SchedulerCommand
    on_done: Callable[[Results], object]
    results: Results = field(default_factory=dict)
    success: Result | None = None  # on any replica, even one that has died since


def awaits_requests(command: commands.Command) -> TypeGuard[commands.Pause | commands.Sleep]:
    return isinstance(command, commands.Pause | commands.Sleep) and command.mode == "wait"


def one_result(results: Results) -> Result:
    """What the operator is told: success if the command stands."""
    return min(results.values(), key=lambda result: (result.error_status != _OVERTAKEN, result.error is not None))


class Broadcast:
    """`on_diverged` is given a replica that could not do what the others have done, and the cause."""

    def __init__(self, replicas: list[Replica], on_diverged: Callable[[Replica, str], None]) -> None:
        self.standing = Standing()
        self._replicas = replicas
        self._on_diverged = on_diverged
        self._ids = count(1)
        self._pending: dict[int, _Pending] = {}
        self._catching_up: dict[Replica, dict[int, SchedulerCommand]] = {}

    def presume(self, command: commands.LoadAdapter) -> None:
        """It stands from the launch on, and no replica serves without it."""
        self.standing.note_success(replace(command, id=next(self._ids)), Result(0))

    def give(self, command: SchedulerCommand, on_done: Callable[[Results], object]) -> None:
        command = replace(command, id=next(self._ids))
        self._pending[command.id] = _Pending(command, on_done)
        self.standing.note_given(command)
        for replica in self._replicas:
            if replica.is_present:
                replica.command(command)
        self.settle()

    def catch_up(self, replica: Replica) -> None:
        """For a new scheduler. It may serve before a pause has finished waiting, since that may wait for it to."""
        standing = self.standing.by_id
        self._catching_up[replica] = {key: command for key, command in standing.items() if not awaits_requests(command)}
        pending = {command_id: each.command for command_id, each in self._pending.items()}
        for _, command in sorted((pending | standing).items()):
            replica.command(command)

    def has_caught_up(self, replica: Replica) -> bool:
        return not self._catching_up[replica]

    def on_result(self, replica: Replica, result: Result) -> None:
        if isinstance(self._catching_up[replica].pop(result.id, None), _ChangesFiles) and result.error:
            self._on_diverged(replica, result.error)
        elif pending := self._pending.get(result.id):
            pending.results[replica.index] = result
            if not result.error:
                pending.success = result
                for each in self._pending.values():  # a later command that has succeeded elsewhere still overrides it
                    if each.success and each.command.id >= result.id:
                        self.standing.note_success(each.command, each.success)
            self.settle()

    def forget(self, replica: Replica) -> None:
        """Its scheduler is gone. The next is given the commands that are still open."""
        for pending in self._pending.values():
            pending.results.pop(replica.index, None)
        self.settle()

    def settle(self) -> None:
        """Answers the commands that wait for nobody any more."""
        while pending := next(filter(self._is_done, self._pending.values()), None):
            del self._pending[pending.command.id]
            if not pending.success:
                self.standing.note_failure(pending.command)
            pending.on_done(pending.results)
            # An unload fails only where the adapter is not loaded, as on a scheduler that came after it.
            can_diverge = pending.success and not isinstance(pending.command, commands.UnloadAdapter)
            for index, result in pending.results.items() if can_diverge else ():
                if result.error and result.error_status != _OVERTAKEN:
                    self._on_diverged(self._replicas[index], result.error)

    def _is_done(self, pending: _Pending) -> bool:
        awaits_absent = isinstance(pending.command, _ChangesFiles)
        awaited = (each for each in self._replicas if each.is_present or (awaits_absent and not each.is_retired))
        needs_none = isinstance(pending.command, commands.ReadStatus)
        return all(replica.index in pending.results for replica in awaited) and (needs_none or bool(pending.results))
