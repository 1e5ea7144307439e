"""Moving a prompt's KV blocks from the engine that prefills it, the producer, to the one that decodes, the consumer.

Blocks go from the producer's ranks to its scheduler, on to the consumer's, and to its ranks. They travel one layer and
KV head at a time, so the two engines may have different numbers of ranks. A head that several ranks hold travels once.

The two engines may also be of different releases, so the tags of the messages between them are spelt out: renaming a
class must not change the wire. A new field comes last and has a default, and an older release passes over it.
"""

from msgspec import Struct


class _Message(Struct, tag=True, array_like=True):
    transfer_id: int  # chosen by the consumer, or, between a producer and its ranks, by the producer


class Fetch(_Message, tag="Fetch"):
    """Consumer -> producer: send this prompt's full blocks from `first_block` on, and end their lease."""

    digest: bytes  # of the model's configuration and the whole prompt
    first_block: int
    checkpoint: str = ""  # the consumer's `ModelInfo.exact_digest`; the first release sends none


class Piece(_Message, tag="Piece"):
    """Producer's rank -> producer -> consumer. A layer with a window may leave out the blocks that lie behind it."""

    layer: int
    kv_head: int
    dtype: str
    shape: list[int]  # blocks, key and value, tokens, head size
    data: memoryview


class Fetched(_Message, tag="Fetched"):
    """Producer -> consumer: no more pieces will come. There were none if it did not have the prompt."""

    has_other_checkpoint: bool = False


class ReadBlocks(_Message):
    """Producer -> each of its ranks, which answers with its pieces and then `RankDone`."""

    blocks: list[list[int]]  # by group


class WritePiece(_Message):
    """Consumer -> each of its ranks that holds the piece's head."""

    blocks: list[list[int]]  # by group
    piece: Piece


class EndWrite(_Message):
    """Consumer -> each of its ranks, which answers `RankDone`."""


class FromKvTransfer(Struct, tag=True, array_like=True):
    """Rank -> scheduler."""

    incarnation: int
    message: "Piece | RankDone"


class RankDone(_Message):
    """A rank has finished its part of a transfer."""

    has_all: bool  # every layer of every head that the rank holds was read or written


ToRank = ReadBlocks | WritePiece | EndWrite
ToConsumer = Piece | Fetched
