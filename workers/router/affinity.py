"""What the router can tell of a body without parsing it: which of its messages a worker has been sent before.

A body is cut wherever one object of a list may end and the next begin, whatever the list is called, so the bodies of
every chat API are alike here. A wrong guess costs only time: the worker's own cache compares whole texts.
"""

import re

from msgspec import Raw

_MAX_BYTES = 2**21  # the start of a longer body stands for all of it
_MAX_CUTS = 2048
_MIN_PART_BYTES = 64
_MSGPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_SALT = re.compile(rb"cache_salt.[^,}\x80-\xff]{0,1024}", re.DOTALL)


def fingerprints(body: Raw) -> dict[int, int]:
    """The sizes of the body's parts, by a hash of each and of the `cache_salt`."""
    data = bytes(memoryview(body)[:_MAX_BYTES])
    parts = data.split(b"\xa4role" if data[0] in _MSGPACK_MAPS else b"},", _MAX_CUTS)
    salt = _SALT.match(data, max(0, data.rfind(b"cache_salt")))
    salt_hash = hash(salt[0]) if salt else 0
    return {hash(part) ^ salt_hash: len(part) for part in parts if len(part) >= _MIN_PART_BYTES}
