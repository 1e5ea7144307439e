"""What a page in a browser may ask of the server."""

import asyncio

import pytest

from tailrace.gateways.http.app import App
from tailrace.ipc.settings import Settings

OTHER, PLAIN = {"origin": "http://other.example"}, {"content-type": "text/plain;charset=UTF-8"}


def is_admitted(headers, **settings):
    """A request that gets past the door meets a 404."""
    pairs = [(name.encode(), value.encode()) for name, value in ({"host": "localhost:8000"} | headers).items()]
    scope, sent = {"path": "/nowhere", "method": "POST", "query_string": b"", "headers": pairs}, []

    async def send(message):
        sent.append(message)

    asyncio.run(App(Settings(model="any", **settings), None)(scope, None, send))
    return {404: True, 403: False}[sent[0]["status"]]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (OTHER | PLAIN, False),
        (OTHER, False),
        (OTHER | {"content-type": "Multipart/Form-Data; boundary=application/json"}, False),
        ({"origin": "null", "content-type": "application/x-www-form-urlencoded"}, False),
        ({"origin": "http://localhost:3000"} | PLAIN, False),
        (OTHER | PLAIN | {"host": "other.example", "sec-fetch-site": "cross-site"}, False),
        (PLAIN, True),
        (OTHER | {"content-type": "application/json"}, True),
        ({"origin": "http://localhost:8000"} | PLAIN, True),
        (OTHER | PLAIN | {"sec-fetch-site": "same-origin"}, True),
        (OTHER | PLAIN | {"x-forwarded-host": "other.example"}, True),
    ],
)
def test_only_what_a_browser_sends_to_another_site_without_asking_is_refused(headers, expected):
    assert is_admitted(headers) == expected


def test_a_key_is_proof_enough():
    assert is_admitted(OTHER | PLAIN | {"authorization": "Bearer k"}, api_key=["k"])


def test_allowed_hosts():
    allowed = ["LocalHost", "::1", "*.example.com", "box:8000"]
    good = ["localhost", "LOCALHOST.:80", "[::1]:8000", "[::1]", "a.example.com", "box:8000"]
    bad = ["", "localhost.evil", "example.com", "aexample.com", "box", "box:1", "127.0.0.1", "[::2]"]
    assert [host for host in good + bad if is_admitted({"host": host}, allowed_hosts=allowed)] == good
