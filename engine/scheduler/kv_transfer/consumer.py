"""Fetches a prompt's blocks from another engine into the prefix cache, where its request then finds them.

Blocks are published only once every rank has all of its part. Whatever goes wrong, the request starts all the same,
and computes what is missing.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tailrace.engine.scheduler.kv_cache.manager import Allocation, KvCacheManager, reusable_blocks
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.engine.scheduler.sequence import Request
from tailrace.ipc.kv_transfer import EndWrite, Fetch, Piece, RankDone, ToConsumer, WritePiece
from tailrace.ipc.settings import TOKENS_PER_BLOCK

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 5.0  # of silence from the producer


@dataclass
class _Transfer:
    request: Request
    producer: str
    allocation: Allocation
    missing_blocks: list[list[int]]  # by group
    heard_at: float
    num_ranks_left: int | None = None  # None while pieces may still come
    has_all: bool = True


class KvConsumer:
    """The decode engine's side of KV transfer."""

    def __init__(
        self,
        kv_cache: KvCacheManager,
        ranks: Ranks,
        to_producer: Callable[[str, object], object],
        checkpoint: str,
        start: Callable[[Request], None],
    ) -> None:
        self._kv_cache = kv_cache
        self._ranks = ranks
        self._to_producer = to_producer
        self._checkpoint = checkpoint
        self._start = start
        self._transfers: dict[int, _Transfer] = {}
        self._stop_keeping: dict[Request, Callable[[], None]] = {}  # the blocks that each has fetched
        self._ids = count()

    def __len__(self) -> int:
        return len(self._transfers)

    def fetch(self, request: Request, producer: str, digest: bytes, now: float) -> None:
        sequence, transfer_id = request.sequences[0], next(self._ids)
        num_tokens = len(sequence.prompt.token_ids)
        if self._ranks.capacity:
            sequence.choose_frequencies(self._ranks.capacity.short_context)
        can_use_blocks = request.submit.sampling.prompt_logprobs is None and self._ranks.capacity is not None
        allocation = self._kv_cache.allocate_for_import(sequence.hashes, num_tokens) if can_use_blocks else None
        if allocation is None:
            if can_use_blocks and not self._kv_cache.has_all_cached(sequence.hashes, num_tokens):
                log.warning(
                    "the KV cache has no room for a prompt's blocks from the other engine, so they are computed here"
                )
            # Any fetch ends the producer's lease. Ask for no blocks, so that it need not hold them until that expires.
            self._to_producer(producer, Fetch(transfer_id, digest, reusable_blocks(num_tokens)))
            self._start(request)
            return
        first_block = allocation.num_hit_tokens // TOKENS_PER_BLOCK
        self._to_producer(producer, Fetch(transfer_id, digest, first_block, self._checkpoint))
        missing_blocks = self._kv_cache.block_ids(allocation, first_block)
        self._transfers[transfer_id] = _Transfer(request, producer, allocation, missing_blocks, now)

    def from_producer(self, producer: str, message: ToConsumer, now: float) -> None:
        transfer = self._transfers.get(message.transfer_id)
        if transfer is None or transfer.producer != producer or transfer.num_ranks_left is not None:
            return
        transfer.heard_at = now
        if isinstance(message, Piece):
            write = WritePiece(message.transfer_id, transfer.missing_blocks, message)
            self._ranks.tell_holders(message.layer, message.kv_head, write)
        else:
            if message.has_other_checkpoint:
                log.error("the prefill engine has other weights or another config.json, so its KV blocks are not used")
            self._end_write(message.transfer_id)

    def from_rank(self, done: RankDone) -> None:
        transfer = self._transfers.get(done.transfer_id)
        if transfer is None or transfer.num_ranks_left is None:
            return
        transfer.num_ranks_left -= 1
        transfer.has_all &= done.has_all
        if transfer.num_ranks_left:
            return
        if transfer.has_all:
            self._kv_cache.commit(transfer.allocation, transfer.allocation.room)
            self._stop_keeping[transfer.request] = self._kv_cache.keep_cached(transfer.allocation)
        else:
            log.warning("a prompt's KV blocks did not arrive from the other engine, so they are computed here")
        self._start(self._drop(done.transfer_id))

    def expire(self, now: float) -> None:
        for transfer_id, transfer in self._transfers.items():
            if transfer.num_ranks_left is None and now - transfer.heard_at > TIMEOUT_SECONDS:
                self._end_write(transfer_id)

    def cancel(self, request: Request) -> None:
        if stop := self._stop_keeping.pop(request, None):
            stop()
        for transfer_id in [key for key, transfer in self._transfers.items() if transfer.request is request]:
            self._end_write(transfer_id)
            self._drop(transfer_id)

    def forget_ranks(self) -> None:
        for transfer_id in list(self._transfers):
            self._start(self._drop(transfer_id))

    def _end_write(self, transfer_id: int) -> None:
        self._transfers[transfer_id].num_ranks_left = self._ranks.size
        self._ranks.tell_all(EndWrite(transfer_id))

    def _drop(self, transfer_id: int) -> Request:
        transfer = self._transfers.pop(transfer_id)
        self._kv_cache.free(transfer.allocation)
        return transfer.request
