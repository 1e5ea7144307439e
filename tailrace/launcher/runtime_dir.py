"""An engine's private folder, which is removed however its processes end."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_PARENT_LENGTH = 60  # a socket's whole path may have about 100 bytes
_JANITOR = 'trap "" HUP INT TERM; read -r _; [ -S "$1" ] && rm -f -- "$1"; rm -rf -- "$0"'


@contextmanager
def private_folder(endpoint: str | None = None) -> Iterator[str]:
    """Readable by its owner alone. If the endpoint is a socket file elsewhere, that goes with it.

    Should this process be killed, or its whole group, a shell outside the group sees its input close and clears up.
    """
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) <= _MAX_PARENT_LENGTH
    folder = tempfile.mkdtemp(prefix="tailrace-", dir=parent if is_short else "/tmp")
    socket_file = endpoint.removeprefix("ipc://") if endpoint and endpoint.startswith("ipc://") else ""
    command = ["tailrace janitor", "-c", _JANITOR, folder, socket_file]
    with subprocess.Popen(command, executable="/bin/sh", stdin=subprocess.PIPE, start_new_session=True) as janitor:
        lock = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_SH)  # systemd-tmpfiles then spares it, however old its files are
            yield folder
        finally:
            os.close(lock)
            if Path(socket_file).is_socket():
                Path(socket_file).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()
