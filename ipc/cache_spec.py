"""What a layer caches for each token, as plain data. A spec covers all ranks, so every rank declares the same ones."""

from msgspec import Struct


class _KeysAndValues(Struct, frozen=True, tag=True):
    kv_heads: tuple[tuple[int, int], ...]  # each rank's heads, as (start, stop); neighbours may hold the same head
    head_dim: int


class Full(_KeysAndValues, frozen=True):
    """A token attends to every token before it."""


class Window(_KeysAndValues, frozen=True):
    """A token attends to the last `window` tokens, itself included."""

    window: int


CacheSpec = Full | Window
