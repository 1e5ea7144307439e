"""A request's body, from the bytes that the router passed on."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgpack
import msgspec

MAX_DEPTH = 100
# The decoder holds the GIL while it builds lists and objects, so a body with millions would stall every stream.
MAX_BRACKETS = 2**19
# Those in strings count too, since a tool call's arguments are JSON within a string, and are decoded later.
_OPENERS = (b"[", b"{", rb"\u005b", rb"\u005B", rb"\u007b", rb"\u007B")
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"
# An escaped backslash and a whole pair are matched too, so that the search steps over them.
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def read_body(raw: msgspec.Raw) -> dict[str, Any]:
    body, may_be_deep = unpack_body(raw), True
    if isinstance(body, bytes | str):
        text = body.encode() if isinstance(body, str) else body
        _check_brackets(num_brackets := sum(map(text.count, _OPENERS)))
        body, may_be_deep = _decode(_decode_json, text.removeprefix(BOM_UTF8)), num_brackets > MAX_DEPTH
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if may_be_deep:
        _check_depth(body)
    return body


def unpack_body(raw: msgspec.Raw) -> Any:
    """The map that a ZeroMQ client sent, or else JSON as bytes or text."""
    if len(raw) > MAX_BRACKETS and not _is_opaque(raw):
        _check_brackets(_decode(_count_containers, bytes(raw)))
    return _decode(msgspec.msgpack.decode, raw)


def _is_opaque(raw: msgspec.Raw) -> bool:
    """It is bytes or text, or a map of bytes as the gRPC gateway sends, so msgpack has no containers to build."""
    for kind in (memoryview, str, dict[str, memoryview]):
        with suppress(ValueError, msgspec.DecodeError):
            msgspec.msgpack.decode(raw, type=kind)
            return True
    return False


def _count_containers(data: bytes) -> int:
    """A first pass that keeps nothing, and stops once past the limit. msgspec has no hook for that."""
    count = sum(map(data.count, _OPENERS))

    def add(container: object) -> None:
        nonlocal count
        if (count := count + 1) > MAX_BRACKETS:
            raise StopIteration

    try:
        msgpack.unpackb(data, list_hook=add, object_hook=add, raw=True, strict_map_key=False)
    except msgpack.StackError:
        raise RecursionError from None
    except StopIteration:
        pass
    return count


def _check_brackets(count: int) -> None:
    if count > MAX_BRACKETS:
        raise ValueError(f"the body opens more than {MAX_BRACKETS} brackets, lists or maps, nested or not")


def _decode_json(text: bytes) -> Any:
    """JavaScript leaves half of an emoji where it cuts a string, and the half then stays in every later request."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return msgspec.json.decode(_SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text))


def _decode(decode: Callable[[Any], Any], data: object) -> Any:
    try:
        return decode(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return
    raise ValueError(_TOO_DEEP)
