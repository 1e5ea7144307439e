"""The limits on one HTTP connection, in memory and with the clock in the test's hand."""

import asyncio
import random
import re

import pytest
import uvicorn
from uvicorn.server import ServerState

from tailrace.gateways.http import connections
from tailrace.gateways.http.connections import (
    BODY_BYTES_PER_SECOND,
    IDLE_SECONDS,
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    MAX_PIPELINED,
    PATIENCE_SECONDS,
    Connections,
    GuardedConnection,
)

GET, WAIT = b"GET / HTTP/1.1\r\n\r\n", b"GET /wait HTTP/1.1\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"


class Wire(asyncio.Transport):
    """A client, and the transport to it. The app answers once it has the body; at /wait, it waits for a hang-up."""

    def __init__(self, loop, registry):
        super().__init__()
        self.loop, self.written, self.num_unsent, self.is_closed, self.num_open = loop, b"", 0, False, 0
        config = uvicorn.Config(self.app, interface="asgi3", ws="none", log_config=None, proxy_headers=False)
        self.connection = GuardedConnection(
            registry, config=config, server_state=ServerState(), app_state={}, _loop=loop
        )
        self.connection.connection_made(self)

    async def app(self, scope, receive, send):
        self.num_open += 1
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/wait":
            await receive()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})
        self.num_open -= 1

    def send(self, data, seconds=0):
        if data and not self.is_closed:
            self.connection.data_received(data)
        for _ in range(seconds):
            self.settle()
            self.connection.tick()
        return self.settle()

    def settle(self):
        for _ in range(3):
            self.loop.run_until_complete(asyncio.sleep(0))
        return self

    @property
    def outcome(self):
        return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", self.written)], self.is_closed

    def write(self, data):
        assert not self.is_closed
        self.written += data

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self.loop.call_soon(self.connection.connection_lost, None)

    abort = close

    def is_closing(self):
        return self.is_closed

    def get_write_buffer_size(self):
        return self.num_unsent

    def pause_reading(self): ...
    def resume_reading(self): ...


@pytest.fixture
def connect(caplog, monkeypatch):
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (64 + 3, 0))
    loop, registry, wires = asyncio.new_event_loop(), Connections(), []
    yield lambda: wires.append(Wire(loop, registry)) or wires[-1]
    for wire in wires:
        wire.close()
        assert wire.settle().num_open == 0
    assert not list(registry) and not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    loop.close()


@pytest.mark.parametrize("piece", [1000, 10**6])
@pytest.mark.parametrize(
    "data",
    [
        b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * MAX_HEAD_BYTES),
        b"GET / HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * MAX_HEAD_BYTES) + GET,
        b"GET / HTTP/1.1\r\nA: %b" % (b"a" * MAX_HEAD_BYTES),
        b"GET / HTTP/1.1\r\n%b\r\n" % (b"a: b\r\n" * (MAX_HEADERS + 1)),
        CHUNKED + b"0\r\n" + b"a: b\r\n" * (MAX_HEADERS + 1),
    ],
    ids=["target", "header", "unfinished", "many", "trailers"],
)
def test_a_large_head_is_refused_however_it_arrives(connect, data, piece):
    wire = connect()
    for start in range(0, len(data), piece):
        wire.send(data[start : start + piece])
    assert wire.outcome == ([431], True)


def test_heads_and_bodies_within_the_limits_never_add_up(connect):
    wire, dice = connect(), random.Random(0)
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
    for offer in [b"", upgrade] * 5:
        data = b"POST / HTTP/1.1\r\n%bCookie: %b\r\nContent-Length: 200000\r\n\r\n" % (offer, b"a" * 60_000) + bytes(
            200_000
        )
        while data:
            wire.send(data[: (size := dice.randint(1, 100_000))])
            data = data[size:]
    assert wire.outcome == ([200] * 10, False)


@pytest.mark.parametrize(
    ("first", "each_second", "seconds", "statuses"),
    [
        (b"", b"", IDLE_SECONDS, []),
        (GET, b"\r\n", IDLE_SECONDS, [200]),
        (b"GET / HTTP/1.1\r\nA: ", b"a", PATIENCE_SECONDS, [408]),
        (POST % 10**7 + bytes(10**6), b"", PATIENCE_SECONDS, [408]),
        (POST % 10**7, b"a", PATIENCE_SECONDS + 1, [408]),
    ],
    ids=["silent", "blank lines", "dripping head", "stalled body", "dripping body"],
)
def test_a_slow_client_is_given_up_in_time_and_no_sooner(connect, first, each_second, seconds, statuses):
    wire = connect().send(first)
    for _ in range(seconds):
        assert not wire.is_closed
        wire.send(each_second, seconds=1)
    assert wire.outcome == (statuses, True)


def test_a_steady_upload_a_long_answer_and_a_slow_download_take_as_long_as_they_like(connect):
    upload, waiting, download = connect().send(POST % (200 * BODY_BYTES_PER_SECOND)), connect().send(WAIT), connect()
    for second in range(200):
        download.num_unsent = 1000 - second
        upload.send(bytes(BODY_BYTES_PER_SECOND), 1), waiting.send(b"", 1), download.send(b"", 1)
    assert (upload.outcome, waiting.outcome, download.is_closed) == (([200], False), ([], False), False)
    assert download.send(b"", PATIENCE_SECONDS).is_closed


def test_a_new_connection_takes_the_place_of_the_longest_idle_and_never_of_a_busy_one(connect):
    busy, reused, idle = connect().send(WAIT), connect(), connect()
    reused.send(GET)
    assert connect().send(GET).outcome == ([200], False)
    assert (busy.is_closed, reused.is_closed, idle.is_closed) == (False, False, True)


def test_pipelined_requests_are_bounded_and_all_end_with_their_connection(connect):
    assert connect().send(GET * 5).settle().outcome == ([200] * 5, False)
    wire = connect().send(WAIT + GET * (MAX_PIPELINED - 1))
    assert (wire.outcome, wire.num_open) == (([], False), 1)
    assert (wire.send(GET * 3).outcome, wire.num_open) == (([], True), 0)


def test_mangled_requests_never_raise_and_never_keep_a_connection_for_ever(connect):
    dice = random.Random(0)
    for _ in range(60):
        data = bytearray(b"".join(dice.choices([GET, POST % 3 + b"abc", CHUNKED + b"0\r\n\r\n"], k=3)))
        start = dice.randrange(len(data))
        data[start : start + dice.randint(0, 9)] = dice.randbytes(dice.randint(0, 2))
        wire = connect().send(bytes(data[:start])).send(bytes(data[start:])).settle()
        for _ in range(IDLE_SECONDS):
            wire.connection.tick()
        assert wire.settle().is_closed
