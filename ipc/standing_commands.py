"""Commands whose effect must outlive the processes that carried them out: ranks, or workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from msgspec.structs import replace

from tailrace.ipc.commands import Command, Result

C = TypeVar("C", bound=Command)
P = TypeVar("P")  # a process, as its sender knows it


@dataclass
class _Standing(Generic[C, P]):
    command: C
    on_done: Callable[[str | None], object]
    is_open: bool = True
    awaited: set[P] = field(default_factory=set)
    error: str | None = None


class StandingCommands(Generic[C, P]):
    """Gives each command to every process, and again, in the same order, to each process that comes later.

    A command is open until all have answered. Then `on_done` gets an error, or None; one that failed no longer stands.
    """

    def __init__(self, processes: Callable[[], Iterable[P]], send: Callable[[P, C], object]) -> None:
        self._processes = processes
        self._send = send
        self._standing: dict[int, _Standing[C, P]] = {}
        self._ids = count(1)

    def issue(self, command: C, on_done: Callable[[str | None], object]) -> int:
        """Returns its id. While there is no process, it stays open for the next."""
        command = replace(command, id=next(self._ids))
        self._standing[command.id] = _Standing(command, on_done, awaited=set(self._processes()))
        self._send_to_all(command)
        return command.id

    def revoke(self, command_id: int, undo: C) -> None:
        """Later processes get neither command. Results of both are ignored."""
        self._standing.pop(command_id, None)
        self._send_to_all(replace(undo, id=next(self._ids)))

    def retire(self, command_id: int) -> None:
        """Its effect has come to outlive the processes by itself, so later ones do not get it."""
        del self._standing[command_id]

    def reopen(self, command_id: int) -> None:
        """Call `on_done` again, when the processes that catch up from now on have answered."""
        self._standing[command_id].is_open = True

    def catch_up(self, process: P) -> None:
        """Bring a new process to the state of the others."""
        for standing in self._standing.values():
            if standing.is_open:
                standing.awaited.add(process)
            self._send(process, standing.command)

    def awaits(self, process: P) -> bool:
        return any(process in standing.awaited for standing in self._standing.values())

    def on_result(self, process: P, result: Result) -> None:
        standing = self._standing.get(result.id)
        if standing is None or process not in standing.awaited:
            return
        standing.awaited.remove(process)
        standing.error = standing.error or result.error
        if not standing.awaited:
            standing.is_open = False
            if standing.error:
                del self._standing[result.id]
            standing.on_done(standing.error)

    def fail(self, process: P, error: str) -> None:
        """The process has died, and the commands that it had not answered fail."""
        for command_id in list(self._standing):
            self.on_result(process, Result(command_id, error))

    def forget_processes(self) -> None:
        """All have died, and the open commands wait for their replacements."""
        for standing in self._standing.values():
            standing.awaited.clear()

    def _send_to_all(self, command: C) -> None:
        for process in self._processes():
            self._send(process, command)
