"""An engine that lives as long as this process wants it to. Closing the launcher's pipe is what stops it."""

import os
import queue
import socket
import subprocess
import threading
import weakref
from contextlib import suppress
from itertools import count

import msgspec

from tailrace.api.session import Session
from tailrace.errors import EngineError
from tailrace.ipc.commands import Result
from tailrace.ipc.control import CannotStart, Launch, Launched, Register
from tailrace.ipc.pipe import Pipe, PipeClosedError
from tailrace.ipc.settings import Settings
from tailrace.launcher.multinode.topology import serve_if_not_first, use_the_job
from tailrace.launcher.spawn import start_module

_STOP_SECONDS = 15.0
_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    """A forked child would otherwise keep the engine alive."""
    for pipe in list(_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_close_inherited_pipes)


class EngineProcess:
    """The launcher that an `LLM` owns, and a session with the engine that it started."""

    def __init__(self, settings: Settings) -> None:
        serve_if_not_first(settings)
        use_the_job(settings)
        self._pid = os.getpid()
        self._has_launched = False
        self._command_ids = count()
        self._results: queue.SimpleQueue[Result | None] = queue.SimpleQueue()  # None: the launcher is gone
        self._process, end = start_module("tailrace.launcher")
        self._pipe = Pipe(end)
        try:
            _pipes.add(self._pipe)
            self._pipe.send(Launch(msgspec.to_builtins(settings)))
            self.launched = self._wait_for_launch()
            self._has_launched = True
            num_slots = settings.max_num_seqs * settings.data_parallel_size
            room = num_slots + settings.max_queued_requests
            self.session = Session(self.launched.endpoint, min(room, max(1024, 2 * num_slots)))
            threading.Thread(target=self._listen, name="tailrace launcher", daemon=True).start()
        except BaseException:
            if hasattr(self, "session"):
                self.session.close("the engine's start was interrupted")
            self._stop_launcher()
            self._pipe.close()
            raise

    def register(self, command: Register) -> str | None:
        """Why the workers could not import it, if so. For one thread at a time."""
        if self.session.failure is None:
            command = msgspec.structs.replace(command, id=next(self._command_ids))
            self._pipe.send(command)
            while result := self._results.get():
                if result.id == command.id:  # else it answers an earlier call, which Ctrl-C interrupted
                    return result.error
        raise EngineError(self.session.failure)

    def close(self) -> None:
        """When this returns, the engine's processes and files are gone."""
        if os.getpid() == self._pid:
            self.session.close("the engine was shut down")
            self._stop_launcher()

    def _wait_for_launch(self) -> Launched:
        try:
            answer = self._pipe.wait()
        except PipeClosedError:
            raise EngineError(f"the launcher exited with status {self._process.wait()}") from None
        if isinstance(answer, CannotStart):
            raise EngineError(answer.message)
        assert isinstance(answer, Launched)
        return answer

    def _listen(self) -> None:
        reason = "the engine has stopped"
        with suppress(OSError):
            while True:
                message = self._pipe.wait()
                if isinstance(message, Result):
                    self._results.put(message)
                elif isinstance(message, CannotStart):
                    reason += f": {message.message}"
        self.session.close(reason)
        self._results.put(None)
        self._pipe.close()

    def _stop_launcher(self) -> None:
        with suppress(OSError, ValueError), socket.socket(fileno=os.dup(self._pipe.fileno())) as end:
            end.shutdown(socket.SHUT_WR)
        if not self._has_launched:
            self._process.terminate()  # it does not read its pipe while it downloads
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
