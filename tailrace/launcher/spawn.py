"""Starts one of our modules as a new Python, with a socket to it as its standard input."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    end: socket.socket  # ours


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """With a safe import path: nothing in the user's folder or `PYTHONPATH` can hide a package of ours."""
    environment = dict(os.environ)
    if environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = str(Path(__file__).parents[2]) + os.pathsep + environment["PYTHONPATH"]
    environment.setdefault("TOKENIZERS_PARALLELISM", "false")
    return [sys.executable, "-P", "-m", module], environment


def start_module(
    module: str,
    inherited: Sequence[int] = (),
    blocked: Sequence[signal.Signals] = (signal.SIGINT,),
    gives_way: bool = False,
) -> Spawned:
    """The process starts with these signals blocked, because Ctrl-C reaches the whole group and only the parent
    should act on it. One that `gives_way` imports at a low priority.
    """
    command, environment = module_command(module)
    if gives_way:
        command.insert(-1, "tailrace.ipc.nice_imports")
    ours, theirs = socket.socketpair()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        # Standard output belongs to the user's program; whatever a child prints goes with the log.
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, pass_fds=inherited, env=environment)
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return Spawned(process, ours)
