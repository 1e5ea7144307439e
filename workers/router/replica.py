"""One replica, as far as the router knows of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from tailrace.ipc.commands import SchedulerCommand
from tailrace.ipc.replicas import Ledger


class Phase(Enum):
    """Of its scheduler. They follow in this order, and the scheduler's death leads from any of them to the first."""

    ABSENT = auto()
    CATCHING_UP = auto()  # with the commands that stand; and its first ranks are loading
    BEGINNING = auto()  # it has been sent `Begin`
    UP = auto()


@dataclass(eq=False)
class Replica:
    """Its scheduler's phase and address, and the news of requests that waits to go there."""

    index: int
    send: Callable[[bytes, object], object]
    phase: Phase = Phase.ABSENT
    peer: bytes = b""
    incarnation: int = -1  # that its scheduler began with, or the last that is known to be gone
    max_model_len: int | None = None  # None while it has no ranks
    pinned: list[int] = field(default_factory=list)
    in_crashed_step: set[int] = field(default_factory=set)
    is_retired: bool = False
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def is_present(self) -> bool:
        return self.phase is not Phase.ABSENT

    @property
    def is_serving(self) -> bool:
        return self.phase is Phase.UP and self.max_model_len is not None

    @property
    def is_ready(self) -> bool:
        """It is serving, or will be in a moment: the launcher may hear of that before the router."""
        return self.phase in (Phase.BEGINNING, Phase.UP) and self.max_model_len is not None

    def forget_scheduler(self) -> None:
        self.phase, self.peer, self.max_model_len, self.ledger = Phase.ABSENT, b"", None, Ledger()

    def send_ledger(self) -> None:
        if self.ledger.admitted or self.ledger.completed or self.ledger.released or self.ledger.moved:
            self.send(self.peer, self.ledger)
            self.ledger = Ledger()

    def command(self, command: SchedulerCommand) -> None:
        self.send_ledger()  # first, so that the result reflects every admission and ending so far
        self.send(self.peer, command)
