"""What a layer caches, as plain data. A spec covers all ranks, so every rank declares the same ones."""

from msgspec import Struct


class _KeysAndValues(Struct, frozen=True, tag=True):
    kv_heads: tuple[tuple[int, int], ...]  # each rank's heads, as (start, stop); neighbours may hold the same head
    head_dim: int

    def shape(self, rank: int) -> tuple[int, int]:
        """The number and the size of a rank's KV heads."""
        return len(range(*self.kv_heads[rank])), self.head_dim


class Full(_KeysAndValues, frozen=True):
    """A token attends to every token before it."""


class Window(_KeysAndValues, frozen=True):
    """A token attends to the last `window` tokens, itself included."""

    window: int


class Latent(Struct, frozen=True, tag=True):
    """One vector for each token, whole on every rank. A token attends to every token before it."""

    size: int


class State(Struct, frozen=True, tag=True):
    """All that a recurrent layer knows of a sequence, the history of its convolution included."""

    sizes: tuple[int, ...]  # float32 values, by rank


CacheSpec = Full | Window | Latent | State
