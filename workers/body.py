"""A request's body, from the bytes that the router passed on."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import msgspec

MAX_DEPTH = 100
# The decoder holds the GIL while it builds lists and objects, so a body with millions would stall every stream.
MAX_BRACKETS = 2**19
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"
# An escaped backslash and a whole pair are matched too, so that the search steps over them.
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def read_body(raw: msgspec.Raw) -> dict[str, Any]:
    body, may_be_deep = _decode(msgspec.msgpack.decode, raw), True
    if isinstance(body, bytes | str):
        text = body.encode() if isinstance(body, str) else body
        num_brackets = text.count(b"[") + text.count(b"{")
        if num_brackets > MAX_BRACKETS:
            raise ValueError(f"the body opens {num_brackets} brackets, nested or not; the limit is {MAX_BRACKETS}")
        body, may_be_deep = _decode(_decode_json, text.removeprefix(BOM_UTF8)), num_brackets > MAX_DEPTH
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if may_be_deep:
        _check_depth(body)
    return body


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
