"""What an engine opens, and which of it needs the key."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from tailrace.ipc import lifeline
from tailrace.ipc.control import Address
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tailrace.launcher import addresses
from tailrace.launcher.addresses import plan_ports
from tailrace.launcher.multinode.ports import reserve_ports
from tailrace.launcher.multinode.topology import find_task
from tests.hosts.network import write_key


@pytest.fixture
def key(tmp_path):
    return write_key(tmp_path / "key")


def ports(**settings):
    settings = Settings(model="m", **settings)
    check(settings)
    with ExitStack() as held:
        return plan_ports(settings, find_task(settings, {}), held)


def test_a_key_alone_opens_nothing(key):
    planned = ports(key_file=str(key))
    assert planned == ports()
    assert not (planned.nodes or planned.store or planned.addresses.pool or planned.addresses.clients)


@pytest.mark.parametrize("url", ["tcp://0.0.0.0:5555", "tcp://*:5555", "tcp://[::]:5555"])
def test_an_endpoint_beyond_loopback_needs_the_key_or_the_flag(url, key):
    with pytest.raises(ValueError, match="--plaintext-endpoint"):
        ports(endpoint=url)
    assert ports(endpoint=url, key_file=str(key)).addresses.clients == [Address(url, key.read_text())]
    assert ports(endpoint=url, key_file=str(key), plaintext_endpoint=True).addresses.clients == [Address(url)]


def test_an_endpoint_on_loopback_needs_neither():
    assert ports(endpoint="tcp://localhost:5555").addresses.clients == [Address("tcp://127.0.0.1:5555")]


def test_the_plain_text_flag_opens_nothing_of_our_own(key):
    plain = {"endpoint": "tcp://127.0.0.1:5555", "plaintext_endpoint": True, "worker_endpoint": "127.0.0.1:7000"}
    planned = ports(nnodes=2, tensor_parallel_size=2, master_addr="127.0.0.1", key_file=str(key), **plain)
    own = [*planned.nodes, *planned.addresses.pool, *planned.addresses.logs, *planned.addresses.plans]
    assert [address.key for address in own] == [key.read_text()] * 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"worker_endpoint": "tcp://127.0.0.1:7000"}, "tailrace keygen"),
        ({"nnodes": 2, "tensor_parallel_size": 2, "master_addr": "127.0.0.1"}, "tailrace keygen"),
        ({"worker_endpoint": "tcp://127.0.0.1:65535"}, "no room"),
        ({"worker_endpoint": "ipc:///tmp/x"}, "tcp://HOST:PORT"),
        ({"plaintext_endpoint": True}, "needs an --endpoint"),
    ],
)
def test_what_cannot_be_opened_safely_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ports(**settings)


def test_reserved_ports_are_kept_from_others_but_their_owners_may_listen_again_and_again():
    with ExitStack() as held:
        first = reserve_ports("127.0.0.1", 3, held)
        for port in [first, first + 1, first + 2] * 2:
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(("size", "num_replicas", "spans_hosts"), [(2, 1, True), (2, 2, False), (1, 4, False)])
def test_only_a_replica_that_spans_hosts_has_its_rendezvous_on_a_port(key, size, num_replicas, spans_hosts):
    job = {"nnodes": 2, "master_addr": "127.0.0.1", "key_file": str(key)}
    assert bool(ports(tensor_parallel_size=size, data_parallel_size=num_replicas, **job).store) == spans_hosts


def test_the_first_host_waits_a_while_for_its_own_name(key, monkeypatch):
    late = [socket.gaierror(socket.EAI_NONAME, "not yet")] * 2
    job = {"nnodes": 2, "tensor_parallel_size": 2, "master_addr": "localhost", "key_file": str(key)}
    monkeypatch.setattr(addresses, "numeric_host", Mock(side_effect=[*late, "127.0.0.1", *late]))
    assert ports(**job).nodes[0].url == "tcp://127.0.0.1:29501"
    monkeypatch.setattr(addresses, "RESOLVE_SECONDS", -1)
    with pytest.raises(ValueError, match="localhost, which cannot be resolved"):
        ports(**job)


def test_a_name_for_the_workers_endpoint_may_come_late_too(key, monkeypatch):
    monkeypatch.setattr(
        addresses, "numeric_host", Mock(side_effect=[socket.gaierror(socket.EAI_NONAME, ""), "127.0.0.1"])
    )
    assert ports(worker_endpoint="tcp://leader:7000", key_file=str(key)).nodes[0].url == "tcp://127.0.0.1:7000"


def test_a_port_that_hangs_up_counts_as_a_link_that_may_come_back():
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor(1) as pool:

        def hang_up():
            with proxy.accept()[0] as connection:
                connection.recv(100)

        pool.submit(hang_up)
        with pytest.raises(ConnectionError, match=f"^{lifeline.UNREACHABLE}"):
            lifeline._ask_mechanism(f"tcp://127.0.0.1:{proxy.getsockname()[1]}")
