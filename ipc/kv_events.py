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


class CacheQuery(Struct, tag="_cache"):
    """The gRPC gateway -> router -> scheduler. It is no part of the public protocol."""

    id: int
    flush: bool = False  # empty the prefix cache, and report nothing
    cursor: int | None = None  # from the last reply; None asks for all that the cache holds


class CacheReply(Struct, tag="_cache"):
    """For a cursor that is None or too old, the changes are `Cleared` and then all that the cache holds."""

    id: int
    cursor: int
    changes: list[Change]
