"""Passes the code that an engine's owner names on to every worker, present and future."""

from collections.abc import Callable

from tailrace.ipc.commands import Result
from tailrace.ipc.control import Control, Register
from tailrace.ipc.standing_commands import StandingCommands
from tailrace.launcher.child import Child
from tailrace.launcher.supervisor import Observer, Supervisor


class Registrar(Observer):
    """Answers the owner once every worker has. A worker that is importing sends no heartbeats, and is marked so."""

    def __init__(self, supervisor: Supervisor, answer: Callable[[Result], None]) -> None:
        self._supervisor = supervisor
        self._answer = answer
        self._commands = StandingCommands[Register, Child](
            lambda: supervisor.children("worker"), lambda worker, command: worker.send(command)
        )

    def register(self, command: Register) -> None:
        self._commands.issue(command, lambda error: self._answer(Result(command.id, error)))
        for worker in self._supervisor.children("worker"):
            worker.is_importing = True

    def on_start(self, child: Child) -> None:
        if child.role == "worker":
            self._commands.catch_up(child)
            child.is_importing = self._commands.awaits(child)

    def on_message(self, child: Child, message: Control) -> None:
        if isinstance(message, Result):
            self._commands.on_result(child, message)
            child.is_importing, child.num_silent_ticks = self._commands.awaits(child), 0

    def on_death(self, child: Child) -> None:
        self._commands.fail(child, "a worker died while importing it")
