"""One process that the launcher answers for, and the pipe to it."""

import asyncio
import itertools
import re
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

from tailrace.ipc import blame
from tailrace.ipc.control import CannotStart, Control, Forked, Heartbeat, Ready
from tailrace.ipc.lifeline import CUT_OFF_STATUS
from tailrace.ipc.pipe import Pipe, PipeClosedError
from tailrace.ipc.settings import Settings
from tailrace.ipc.signals import LAUNCHERS_SIGNALS
from tailrace.ipc.status import Role
from tailrace.launcher.spawn import start_module

_numbers = itertools.count()
_EXIT_SECONDS = 0.2  # from the end of a child's pipe until its death is reported, even with no status to tell


def rank_module(settings: Settings) -> str:
    return "tailrace.engine.replay" if settings.replay else "tailrace.engine.executor"


def count_oom_kills() -> int:
    """How many processes Linux has killed for want of memory, the host's or a container's. It does not say which."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


class Child(ABC):
    """What the supervisor sees of a process, on this host or on another."""

    pid: int
    host: str | None = None  # None: this one
    status: int | None = None  # once it has exited
    has_seen_oom_kill = False  # its host has killed some process for want of memory since this one started

    def __init__(self, role: Role, index: int) -> None:
        self.role = role
        self.index = index
        self.name = f"{role}-{next(_numbers)}"
        self.is_ready = False
        self.startup_error: str | None = None  # why it could not start
        self.is_importing = False  # it is loading a user's module, and sends no heartbeat meanwhile
        self.num_silent_ticks = self.num_suspended_ticks = 0

    def __str__(self) -> str:
        return f"{self.role} {self.index} (pid {self.pid}{f' on {self.host}' if self.host else ''})"

    @abstractmethod
    def watch(self, on_message: Callable[["Child", Control], None], on_exit: Callable[["Child"], None]) -> None: ...

    @abstractmethod
    def send(self, message: Control) -> None: ...

    @abstractmethod
    def is_suspended(self) -> bool: ...

    @abstractmethod
    def hang_up(self) -> None:
        """Closes the pipe: no further message or exit is reported, and the child takes it as the order to exit."""

    @abstractmethod
    def kill(self) -> None:
        """Hangs up too. It does not wait: a process that hangs in a driver outlives even SIGKILL."""

    @abstractmethod
    def is_gone(self) -> bool:
        """It has exited, and holds no memory, GPU or port any more. This also reaps it."""

    @abstractmethod
    def take_suspects(self, folder: str) -> blame.Suspects | None:
        """Of a dead worker: the requests whose code it was running."""

    @property
    def was_killed_from_outside(self) -> bool:
        """Then no request can be the cause of its death."""
        return self.status == -signal.SIGKILL and not self.has_seen_oom_kill

    def exit_reason(self) -> str:
        if (status := self.status) is None:
            return f"{self} is exiting"
        if status == -signal.SIGKILL:
            if not self.is_ready:
                return f"{self} was killed while starting, perhaps for want of memory"
            return f"{self} was killed" + (", probably for want of memory" if self.has_seen_oom_kill else "")
        if status == CUT_OFF_STATUS and self.host:
            return f"{self} lost its connection"
        return f"{self} died: {signal.strsignal(-status)}" if status < 0 else f"{self} exited with status {status}"

    def _note(self, message: Control) -> None:
        if isinstance(message, Heartbeat | Ready):
            self.num_silent_ticks = 0
        if isinstance(message, Ready):
            self.is_ready = True
        elif isinstance(message, Forked) and not self.pid:
            self.pid = message.pid
        elif isinstance(message, CannotStart):
            self.startup_error = message.message


class Process(Protocol):
    """The part of `Popen` that a child needs."""

    pid: int

    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


class PipedChild(Child):
    """A process of this host. It waits for its `Start` message, and exits when it notices that it was hung up on."""

    def __init__(self, role: Role, index: int, process: Process, pipe: Pipe) -> None:
        super().__init__(role, index)
        self._process, self._pipe, self.pid = process, pipe, process.pid
        self._is_open = self._is_watched = True
        self._num_oom_kills_at_start = count_oom_kills()

    def watch(self, on_message: Callable[[Child, Control], None], on_exit: Callable[[Child], None]) -> None:
        def read() -> None:
            try:
                for message in self._pipe.receive():
                    self._note(message)
                    on_message(self, message)
                    if not self._is_open:
                        return
            except PipeClosedError:
                self._close()
                self._process.kill()
                report_exit(loop.time() + _EXIT_SECONDS)

        def report_exit(deadline: float) -> None:
            if not self._is_watched:
                return
            if self.is_gone() or loop.time() > deadline:
                self.has_seen_oom_kill = count_oom_kills() > self._num_oom_kills_at_start
                on_exit(self)
            else:
                loop.call_later(0.001, report_exit, deadline)

        loop = asyncio.get_running_loop()
        loop.add_reader(self._pipe.fileno(), read)

    def send(self, message: Control) -> None:
        self._pipe.send(message)

    def is_suspended(self) -> bool:
        try:
            return bool(self.pid) and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def hang_up(self) -> None:
        self._is_watched = False
        self._close()

    def kill(self) -> None:
        self.hang_up()
        self._process.kill()

    def is_gone(self) -> bool:
        self.status = self._process.poll()
        return self.status is not None

    def take_suspects(self, folder: str) -> blame.Suspects | None:
        return blame.take_note(folder, self.name)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
            self._pipe.close()


class LocalChild(PipedChild):
    """A new Python, which starts importing its module at once."""

    def __init__(
        self, role: Role, index: int, module: str, inherited: Sequence[int] = (), gives_way: bool = False
    ) -> None:
        process, end = start_module(module, inherited, LAUNCHERS_SIGNALS, gives_way)
        super().__init__(role, index, process, Pipe(end))


def wait_until_gone(children: Sequence[Child], seconds: float) -> list[Child]:
    """Blocks. Returns those that are still there."""
    deadline = time.monotonic() + seconds
    while (left := [child for child in children if not child.is_gone()]) and time.monotonic() < deadline:
        time.sleep(0.002)
    return left
