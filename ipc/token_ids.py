"""A prompt's token ids as a packed array, which crosses a socket as one run of bytes.

As a list, 100,000 ids take milliseconds to encode, decode and free in each process on the way to the ranks.
"""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    TokenIds = array[int]
else:
    TokenIds = array  # it takes no subscript before Python 3.12


def pack(token_ids: Iterable[int] = ()) -> TokenIds:
    """A new array of 32-bit integers. Given `bytes`, it reads them as such."""
    try:
        return array("i", token_ids)
    except OverflowError:
        raise ValueError("the prompt has a token id that does not fit in 32 bits") from None
