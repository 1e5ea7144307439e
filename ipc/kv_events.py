"""What the prefix cache holds, for a gateway that routes by it."""

from msgspec import Struct


class Stored(Struct, tag=True, array_like=True):
    block_hash: bytes
    parent_hash: bytes | None
    token_ids: list[int]


class Removed(Struct, tag=True, array_like=True):
    block_hash: bytes


class Cleared(Struct, tag=True, array_like=True):
    pass


Change = Stored | Removed | Cleared
