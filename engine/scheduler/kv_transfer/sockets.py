"""The sockets between engines: one that consumers dial, and one to each producer on the operator's list."""

from collections.abc import Iterator

from tailrace.ipc import curve
from tailrace.ipc.control import Address
from tailrace.ipc.hostnames import is_loopback, numeric_host
from tailrace.ipc.kv_transfer import Fetch, ToConsumer
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Hub, Link


class KvTransferSockets:
    """`in_use` is empty unless the operator has set up KV transfer."""

    def __init__(self, settings: Settings) -> None:
        port = settings.kv_transfer_port
        if settings.replay and (port is not None or settings.kv_transfer_peer):
            raise ValueError("--replay computes no KV blocks, so it excludes --kv-transfer-port and --kv-transfer-peer")
        if port == 0:
            raise ValueError("--kv-transfer-port cannot be 0: other engines must name it")
        own = [] if port is None else [_address(numeric_host(settings.host), port, settings)]
        self.consumers: Hub[Fetch] = Hub(own, Fetch, max_message_bytes=1024)
        self._producers: dict[str, Link[ToConsumer]] = {}
        for peer in settings.kv_transfer_peer:
            host, _, digits = peer.rpartition(":")
            if not (host and digits.isdigit() and 0 < int(digits) < 65536):
                raise ValueError(f"--kv-transfer-peer {peer} is not HOST:PORT")
            self._producers[peer] = Link(_address(host, int(digits), settings), ToConsumer)
        self.in_use = [*([self.consumers] if own else []), *self._producers.values()]

    def to_producer(self, producer: str, message: object) -> None:
        self._producers[producer].send(message)

    def from_producers(self) -> Iterator[tuple[str, ToConsumer]]:
        return ((producer, message) for producer, link in self._producers.items() for message in link.receive())


def _address(host: str, port: int, settings: Settings) -> Address:
    is_local = is_loopback(host)
    key = curve.read_key(settings.key_file) if is_local else curve.require_key(settings.key_file, "KV transfer")
    return Address(f"tcp://{host}:{port}", key)
