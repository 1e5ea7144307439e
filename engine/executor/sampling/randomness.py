"""Random numbers as a function of (seed, sample, position). With no state, there is none to save or to roll back."""

import hashlib

import numpy as np
from numpy.typing import NDArray

# As arrays, which numpy would otherwise make of them in every call.
_GAMMA, _MIX_1, _MIX_2, _SHIFT_1, _SHIFT_2, _DROPPED_BITS = (
    np.array(number, np.uint64) for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 30, 27, 40)
)


def stream_key(seed: int, sample: int) -> int:
    """Neighbouring seeds get unrelated keys."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest())


def uniform(keys: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.float64]:
    """That element of each key's SplitMix64 stream, in [0, 1) and exact in float32. The arithmetic wraps around."""
    bits = keys + positions.view(np.uint64) * _GAMMA
    bits = (bits ^ bits >> _SHIFT_1) * _MIX_1
    bits = (bits ^ bits >> _SHIFT_2) * _MIX_2
    numbers: NDArray[np.float64] = (bits >> _DROPPED_BITS).astype(np.float64) / 2.0**24
    return numbers
