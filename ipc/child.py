"""How every child of a launcher begins and ends. None outlives its launcher."""

import ctypes
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from setproctitle import setproctitle

from tailrace.ipc.control import HEARTBEAT_SECONDS, CannotStart, Heartbeat, Ready, Start
from tailrace.ipc.logs import start_logging
from tailrace.ipc.pipe import Pipe, PipeClosedError
from tailrace.ipc.signals import LAUNCHERS_SIGNALS

log = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Launcher(Pipe):
    """A child's end of its pipe."""

    is_ready = False
    _next_beat = 0.0

    def ready(self, notice: str = "", device_type: str | None = None) -> None:
        self.is_ready = True
        self.send(Ready(notice, device_type))

    def beat(self) -> bool:
        """Call from the main loop, at least every `HEARTBEAT_SECONDS`. True when it was time for one."""
        now = time.monotonic()
        if now < self._next_beat:
            return False
        self._next_beat = now + HEARTBEAT_SECONDS / 2
        if self.has_room():  # if the launcher is suspended the pipe fills, and a send would block this loop
            self.send(Heartbeat())
        return True


Main = Callable[[Start, Launcher], None]


def take_standard_input() -> socket.socket:
    """The pipe arrives as standard input; move it to where neither users' code nor their subprocesses can reach it."""
    end = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return end


def let_subprocesses_be_signalled() -> None:
    """For a process that runs users' code. An ignored signal stays ignored in a subprocess; a handled one does not."""
    for number in LAUNCHERS_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def _tie_to_launcher(at_its_death: signal.Signals) -> Launcher:
    for number in LAUNCHERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHERS_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, at_its_death)
    launcher = Launcher(take_standard_input())
    if launcher.is_abandoned():  # it died while this process was importing, so no signal will come
        os._exit(0)
    # A process forked by a plugin would keep the pipe open, and the launcher would not see this one die.
    os.register_at_fork(after_in_child=launcher.close)
    return launcher


def _reuse_buffers() -> None:
    """glibc would return each long message's buffer to the kernel, and fault the next one's pages in one by one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**21)
        mallopt(_M_TRIM_THRESHOLD, 2**23)


def run(main: Main, *, says_goodbye: bool = False) -> NoReturn:
    """Be a child process with a role.

    When the launcher dies, a child that `says_goodbye` is woken to read `PipeClosedError`; the others are killed.
    """

    def take_role(launcher: Launcher) -> None:
        start = launcher.wait()
        assert isinstance(start, Start)
        name = f"{start.role} {start.engine_index}"
        setproctitle(f"tailrace {name}")
        start_logging(name, start.settings.log_level, start.settings.log_format)
        if start.role != "rank" or start.settings.replay:  # tensors are better served by glibc's adaptive limits
            _reuse_buffers()
        main(start, launcher)

    live(take_role, signal.SIGCONT if says_goodbye else signal.SIGKILL)


def live(work: Callable[[Launcher], None], at_launchers_death: signal.Signals) -> NoReturn:
    """Be a child process. A `ValueError` or `OSError` before `Launcher.ready` is shown to the user as it is."""
    launcher = _tie_to_launcher(at_launchers_death)
    status = 0
    try:
        work(launcher)
    except PipeClosedError:
        pass
    except BaseException as error:
        status = 1
        is_explained = isinstance(error, ValueError | OSError) and not launcher.is_ready
        log.log(logging.DEBUG if is_explained else logging.ERROR, "failed", exc_info=True)
        if not launcher.is_ready:
            launcher.send(CannotStart(str(error) if is_explained else f"{type(error).__name__}: {error}"))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # threads of torch or of a plugin must not hold the exit up
