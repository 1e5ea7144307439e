"""Closes an engine's ports ahead of its drain, so that every connection is either served or refused.

A proxy tries another server when its connection is refused. It does not send a POST again that got a 503 or a reset.
"""

import asyncio
import ctypes
import logging
import socket
import struct
from selectors import EVENT_READ, DefaultSelector

from tailrace.ipc.control import Control, Drain, Drained, Ready
from tailrace.launcher.child import Child
from tailrace.launcher.supervisor import Observer, Supervisor

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 0.1  # for the handshakes that are under way to complete
_POLL_SECONDS = 0.02
_SO_ATTACH_FILTER = 26
_DROP_SYN = (  # classic BPF, which sees a segment from its TCP header on: (operation, jump if true, if false, operand)
    (0x30, 0, 0, 13),  # load the byte of flags
    (0x45, 0, 1, 0x02),  # is SYN set?
    (0x06, 0, 0, 0),  # drop the segment
    (0x06, 0, 0, 0xFFFFFFFF),  # keep all of it
)


class PortCloser(Observer):
    """Its `close` is the supervisor's `before_drain`, with `--health-port`."""

    def __init__(self, supervisor: Supervisor, listener: socket.socket | None) -> None:
        self._supervisor, self._listener = supervisor, listener
        self._undrained: set[Child] = set()

    async def close(self) -> None:
        """Returns when no gateway has a client left. The port closes with the last process's copy of the socket."""
        if self._listener:
            await _empty_backlog(self._listener)
            self._listener.close()
        self._supervisor.replaces_gateways = False
        self._supervisor.observers.append(self)
        self._undrained = set(self._supervisor.children("gateway"))
        for gateway in self._undrained:
            if gateway.is_ready:
                gateway.send(Drain())
        while self._undrained:
            await asyncio.sleep(_POLL_SECONDS)

    def on_message(self, child: Child, message: Control) -> None:
        if isinstance(message, Ready) and child in self._undrained:
            child.send(Drain())
        elif isinstance(message, Drained):
            self._undrained.discard(child)

    def on_death(self, child: Child) -> None:
        self._undrained.discard(child)


async def _empty_backlog(listener: socket.socket) -> None:
    """Closing a listener resets the connections that wait to be accepted, and their requests are already sent.

    So new ones are first ignored. Their clients try again after a second, and are then refused.
    """
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
    try:
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
        )
    except OSError as error:
        log.warning("the kernel refuses a socket filter, so a connection may be reset as the port closes: %s", error)
    await asyncio.sleep(_HANDSHAKE_SECONDS)
    with DefaultSelector() as backlog:
        backlog.register(listener, EVENT_READ)
        while backlog.select(0):
            await asyncio.sleep(_POLL_SECONDS)
