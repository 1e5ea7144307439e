import contextlib
import socket

import pytest

from tailrace.ipc import control, pool
from tailrace.ipc.child import Launcher
from tailrace.ipc.codec import encode
from tailrace.ipc.control import Address
from tailrace.ipc.pipe import Pipe, PipeClosedError
from tailrace.ipc.sockets import Hub, Link, Sent, Waiter


def receive(source, count):
    got = []
    while len(got) < count:
        Waiter(source).wait(10)
        assert source.is_readable()
        got += source.receive()
    return got


@pytest.fixture
def pair(tmp_path_factory):
    def make(**options):
        address = Address(f"ipc://{tmp_path_factory.mktemp('s')}/hub")
        hub = stack.enter_context(contextlib.closing(Hub([address], pool.Cancel, **options)))
        link = stack.enter_context(contextlib.closing(Link(address, pool.Cancel, "peer")))
        link.send(pool.Cancel(0))
        assert receive(hub, 1) == [(b"peer", pool.Cancel(0))]
        return hub, link

    with contextlib.ExitStack() as stack:
        yield make


def test_a_reader_that_pauses_loses_and_reorders_nothing(pair):
    hub, link = pair()
    assert {hub.send(b"peer", pool.Cancel(number)) for number in range(20_000)} == {Sent.QUEUED}
    assert [message.request_id for message in receive(link, 20_000)] == list(range(20_000))


def test_a_send_says_when_its_peer_is_unknown(pair):
    assert pair()[0].send(b"stranger", pool.Cancel(1)) is Sent.GONE


def test_an_undecodable_message_is_logged_and_the_next_arrives(pair, caplog):
    hub, link = pair()
    link.socket.send(b"\x80\x04cos\nsystem\n.")
    link.socket.send_multipart([encode(pool.Cancel(1)), b"extra"])
    link.send(pool.Cancel(2))
    assert receive(hub, 1) == [(b"peer", pool.Cancel(2))]
    assert caplog.text.count("undecodable") == 2


def test_heartbeats_never_block_on_a_launcher_that_does_not_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)  # what would block is dropped
        child = Launcher(theirs)
        for _ in range(10_000):
            child._next_beat = 0
            child.beat()
        child.send(control.Ready())
        assert list(Pipe(ours).receive())[-1] == control.Ready()


def test_a_pipe_gives_its_last_messages_before_it_says_that_it_closed():
    ours, theirs = map(Pipe, socket.socketpair())
    assert list(ours.receive()) == []
    theirs.send(control.CannotStart("why"))
    theirs.close()
    assert ours.wait() == control.CannotStart("why")
    with pytest.raises(PipeClosedError):
        list(ours.receive())
    ours.close()
