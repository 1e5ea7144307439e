"""How every gateway lives and ends: it sends heartbeats until told to stop, and then answers every open request."""

import asyncio
from collections.abc import Awaitable, Callable

from tailrace.connection import Connection
from tailrace.ipc.child import Launcher
from tailrace.ipc.client import Error
from tailrace.ipc.control import HEARTBEAT_SECONDS, Drain, Drained, Stop
from tailrace.ipc.pipe import PipeClosedError

_TURN_SECONDS = 0.01
_LAST_TURNS = 100


async def serve_until_stopped(
    launcher: Launcher, connection: Connection, drain: Callable[[], Awaitable[object]]
) -> None:
    """When this returns, every request has ended, and later ones are refused.

    `drain` waits for the clients to take the responses that are under way.
    """
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[str] = loop.create_future()
    draining: list[asyncio.Task[None]] = []

    async def drain_and_report() -> None:
        await drain()
        launcher.send(Drained())

    def read() -> None:
        message = None
        try:
            for order in launcher.receive():
                if isinstance(order, Drain):
                    draining.append(loop.create_task(drain_and_report()))
                elif isinstance(order, Stop):
                    message = order.message
                    break
        except PipeClosedError:
            message = "the engine has stopped"
        if message:
            loop.remove_reader(launcher.fileno())
            stopped.set_result(message)

    loop.add_reader(launcher.fileno(), read)
    launcher.ready()
    while not stopped.done():
        launcher.beat()
        await asyncio.wait([stopped], timeout=HEARTBEAT_SECONDS)
    for task in draining:
        task.cancel()
    await _take_last_chunks(connection)
    connection.fail(Error(503, stopped.result()))


async def _take_last_chunks(connection: Connection) -> None:
    """If the router is alive it ends each request itself, and a busy gateway may still have those chunks to read."""
    num_quiet_turns = 0
    while connection.is_waiting and num_quiet_turns < _LAST_TURNS:
        num_messages = connection.num_messages
        await asyncio.sleep(_TURN_SECONDS)
        num_quiet_turns += connection.num_messages == num_messages
