"""A body has the same limits in JSON and in msgpack."""

import json
import random

import msgspec
import pytest

from tailrace.workers import body
from tailrace.workers.body import read_body

LIMIT = 300


def as_json(value):
    return msgspec.Raw(msgspec.msgpack.encode(json.dumps(value).encode()))


def as_msgpack(value):
    return msgspec.Raw(msgspec.msgpack.encode(value))


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(body, "MAX_BRACKETS", LIMIT)


@pytest.mark.parametrize("pack", [as_json, as_msgpack])
@pytest.mark.parametrize("item", [[], {}, "["])
def test_lists_maps_and_brackets_in_strings_count_alike(pack, item):
    assert read_body(pack(fits := {"x": [item] * (LIMIT - 2)})) == fits
    with pytest.raises(ValueError, match=f"more than {LIMIT} brackets"):
        read_body(pack({"x": [item] * (LIMIT - 1)}))


def test_an_escape_hides_no_bracket():
    with pytest.raises(ValueError, match="brackets"):
        read_body(as_msgpack(b'{"arguments": "%b"}' % (rb"\u005B" * LIMIT)))


def test_tensors_from_the_grpc_gateway_may_hold_any_bytes():
    assert read_body(as_msgpack(sent := {"request": b"[\x90" * LIMIT})) == sent


@pytest.mark.parametrize("depth", [101, 299, 5000])
def test_deep_msgpack_is_refused(depth):
    with pytest.raises(ValueError, match="nested"):
        read_body(msgspec.Raw(b"\x81\xa1x" + b"\x91" * depth + b"\x01"))


def test_mangled_bodies_are_read_or_refused():
    dice, value = random.Random(0), {"a": [{"b": [1, 2.5, None, "text"]}] * 30}
    for _ in range(2000):
        data = bytearray(dice.choice([as_json, as_msgpack])(value))
        data[dice.randrange(len(data))] = dice.randrange(256)
        try:
            assert isinstance(read_body(msgspec.Raw(bytes(data))), dict)
        except ValueError as error:
            assert "the body" in str(error)
