"""Moving a prompt's KV blocks from the engine that computed them, the lender, to the one that decodes, the borrower.

Blocks go from the lender's ranks to its scheduler, on to the borrower's, and to all of its ranks. They travel one
layer and KV head at a time, so the two engines may have different numbers of ranks.
"""

from msgspec import Struct


class _Message(Struct, tag=True, array_like=True):
    transfer_id: int  # chosen by the borrower, or, between a lender and its ranks, by the lender


class Fetch(_Message):
    """Borrower -> lender: send this prompt's full blocks from `first_block` on, and end their lease."""

    digest: bytes  # of the model's configuration and the whole prompt
    first_block: int


class Piece(_Message):
    """Lender's rank -> lender -> borrower."""

    layer: int
    kv_head: int
    dtype: str
    shape: list[int]  # blocks, key and value, tokens, head size
    data: memoryview


class Fetched(_Message):
    """Lender -> borrower: no more pieces will come. There were none if it did not have the prompt."""


class ReadBlocks(_Message):
    """Lender -> each of its ranks, which answers with its pieces and then `RankDone`."""

    blocks: list[int]


class WritePiece(_Message):
    """Borrower -> each of its ranks."""

    blocks: list[int]
    piece: Piece


class EndWrite(_Message):
    """Borrower -> each of its ranks, which answers `RankDone`."""


class FromHandover(Struct, tag=True, array_like=True):
    """Rank -> scheduler."""

    generation: int
    message: "Piece | RankDone"


class RankDone(_Message):
    has_all: bool  # every layer of every head that the rank holds was read or written


ToRank = ReadBlocks | WritePiece | EndWrite
ToBorrower = Piece | Fetched
