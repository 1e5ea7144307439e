"""Passes the code that an engine's owner names on to every worker, present and future."""

from collections.abc import Callable

from tailrace.ipc.control import Control, Register, Registered
from tailrace.launcher.child import Child
from tailrace.launcher.supervisor import Observer, Supervisor


class Registrar(Observer):
    """The owner waits for each answer before its next order."""

    def __init__(self, supervisor: Supervisor, answer: Callable[[Registered], None]) -> None:
        self._supervisor = supervisor
        self._answer = answer
        self._orders: dict[str, Register] = {}
        self._open: Registered | None = None
        self._awaited: set[Child] = set()

    def register(self, order: Register) -> None:
        self._orders[order.name], self._open = order, Registered(order.name)
        for worker in self._supervisor.children("worker"):
            self._await(worker)
            worker.send(order)

    def on_start(self, child: Child) -> None:
        if child.role == "worker":
            for order in self._orders.values():
                child.send(order)
            if self._open:
                self._await(child)

    def on_message(self, child: Child, message: Control) -> None:
        if isinstance(message, Registered) and self._open and message.name == self._open.name:
            self._settle(child, message.error)

    def on_death(self, child: Child) -> None:
        if child in self._awaited:
            self._settle(child, "a worker died while importing it")

    def _await(self, worker: Child) -> None:
        self._awaited.add(worker)
        worker.is_importing = True

    def _settle(self, child: Child, error: str | None) -> None:
        assert self._open is not None
        self._awaited.discard(child)
        child.is_importing, child.num_silent_ticks = False, 0
        if error:
            self._open.error = error
            self._orders.pop(self._open.name, None)
        if not self._awaited:
            self._answer(self._open)
            self._open = None
