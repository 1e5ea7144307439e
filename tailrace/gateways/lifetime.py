"""How every gateway lives and ends: it sends heartbeats until told to stop, and then answers every open request."""

import asyncio

from tailrace.connection import Connection
from tailrace.ipc.child import Launcher
from tailrace.ipc.client import Error
from tailrace.ipc.control import HEARTBEAT_SECONDS, Stop
from tailrace.ipc.pipe import PipeClosedError

_TURN_SECONDS = 0.01
_LAST_TURNS = 100


async def serve_until_stopped(launcher: Launcher, connection: Connection) -> None:
    """When this returns, every request has ended, and later ones are refused."""
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[str] = loop.create_future()

    def read() -> None:
        try:
            message = next((order.message for order in launcher.receive() if isinstance(order, Stop)), None)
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
    await _take_last_chunks(connection)
    connection.fail(Error(503, stopped.result()))


async def _take_last_chunks(connection: Connection) -> None:
    """If the router is alive it ends each request itself, and a busy gateway may still have those chunks to read."""
    num_quiet_turns = 0
    while connection.is_waiting and num_quiet_turns < _LAST_TURNS:
        num_messages = connection.num_messages
        await asyncio.sleep(_TURN_SECONDS)
        num_quiet_turns += connection.num_messages == num_messages
