"""The sockets between engines: one that borrowers dial, and one to each lender on the operator's list."""

from collections.abc import Iterator

from tailrace.ipc import curve
from tailrace.ipc.control import Address
from tailrace.ipc.hostnames import is_loopback, numeric_host
from tailrace.ipc.kv_transfer import Fetch, ToBorrower
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Hub, Link


class HandoverSockets:
    def __init__(self, settings: Settings) -> None:
        port = settings.kv_transfer_port
        if settings.replay and (port is not None or settings.kv_transfer_peer):
            raise ValueError("--replay computes no KV blocks, so it excludes --kv-transfer-port and --kv-transfer-peer")
        if port == 0:
            raise ValueError("--kv-transfer-port cannot be 0: other engines must name it")
        own = [] if port is None else [_address(numeric_host(settings.host), port, settings)]
        self.borrowers: Hub[Fetch] = Hub(own, Fetch, max_message_bytes=1024)
        self._lenders: dict[str, Link[ToBorrower]] = {}
        for peer in settings.kv_transfer_peer:
            host, _, digits = peer.rpartition(":")
            if not (host and digits.isdigit() and 0 < int(digits) < 65536):
                raise ValueError(f"--kv-transfer-peer {peer} is not HOST:PORT")
            self._lenders[peer] = Link(_address(host, int(digits), settings), ToBorrower)
        self.in_use = [*([self.borrowers] if own else []), *self._lenders.values()]

    def to_lender(self, lender: str, message: object) -> None:
        self._lenders[lender].send(message)

    def from_lenders(self) -> Iterator[tuple[str, ToBorrower]]:
        return ((lender, message) for lender, link in self._lenders.items() for message in link.receive())


def _address(host: str, port: int, settings: Settings) -> Address:
    is_near = is_loopback(host)
    key = curve.read_key(settings.key_file) if is_near else curve.require_key(settings.key_file, "KV transfer")
    return Address(f"tcp://{host}:{port}", key)
