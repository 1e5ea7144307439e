"""Holds a prefilled prompt's blocks until another engine fetches them, or their lease runs out."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tailrace.engine.scheduler.kv_cache.manager import Allocation, KvCacheManager
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.engine.scheduler.sequence import Sequence
from tailrace.ipc.kv_transfer import Fetch, Fetched, Piece, RankDone, ReadBlocks
from tailrace.ipc.settings import TOKENS_PER_BLOCK

LEASE_SECONDS = 30.0
LEAST_LEASE_SECONDS = 2.0  # when requests wait for its blocks; a decode engine that is coming takes milliseconds


@dataclass(eq=False)
class _Lease:
    digest: bytes
    allocation: Allocation
    size: int  # in blocks for every layer, rounded up
    ends_at: float


@dataclass
class _Reading:
    consumer: bytes
    their_id: int
    num_ranks_left: int


class KvProducer:
    """The prefill engine's side of KV transfer."""

    def __init__(
        self, kv_cache: KvCacheManager, ranks: Ranks, to_consumer: Callable[[bytes, object], object], checkpoint: str
    ) -> None:
        self._kv_cache = kv_cache
        self._ranks = ranks
        self._to_consumer = to_consumer
        self._checkpoint = checkpoint
        self._leases: list[_Lease] = []
        self._num_leased = 0
        self._readings: dict[int, _Reading] = {}
        self._ids = count(-1, -1)  # negative, as this engine's consumer uses ids from 0 up with the same ranks

    def hold(self, digest: bytes, sequence: Sequence, now: float) -> None:
        """Leases never hold more than half of the cache, apart from the newest: requests come first."""
        assert sequence.allocation is not None
        allocation = self._kv_cache.hold_for_export(sequence.allocation, len(sequence.prompt.token_ids))
        blocks = self._kv_cache.block_ids(allocation)
        size = -(-sum(map(len, blocks)) // len(blocks))
        self._leases.append(_Lease(digest, allocation, size, now + LEASE_SECONDS))
        self._num_leased += size
        while len(self._leases) > 1 and self._num_leased > self._kv_cache.block_counts.total // 2:
            self._end(self._leases[0])

    def expire(self, now: float) -> None:
        while self._leases and self._leases[0].ends_at <= now:
            self._end(self._leases[0])

    def make_way(self, now: float) -> None:
        self.expire(now + LEASE_SECONDS - LEAST_LEASE_SECONDS)

    def from_consumer(self, consumer: bytes, fetch: Fetch) -> None:
        lease = next((lease for lease in self._leases if lease.digest == fetch.digest), None)
        if fetch.checkpoint and fetch.checkpoint != self._checkpoint:
            self._to_consumer(consumer, Fetched(fetch.transfer_id, has_other_checkpoint=True))
        elif lease and 0 <= fetch.first_block * TOKENS_PER_BLOCK < lease.allocation.room:
            transfer_id = next(self._ids)
            self._readings[transfer_id] = _Reading(consumer, fetch.transfer_id, self._ranks.size)
            self._ranks.tell_all(ReadBlocks(transfer_id, self._kv_cache.block_ids(lease.allocation, fetch.first_block)))
        else:
            self._to_consumer(consumer, Fetched(fetch.transfer_id))
        if lease:
            self._end(lease)  # safe already: the ranks read the blocks before any later plan can overwrite them

    def from_rank(self, message: Piece | RankDone) -> None:
        transfer_id = message.transfer_id
        if (reading := self._readings.get(transfer_id)) is None:
            return
        if isinstance(message, Piece):
            message.transfer_id = reading.their_id
            self._to_consumer(reading.consumer, message)
            return
        reading.num_ranks_left -= 1
        if not reading.num_ranks_left:
            self._to_consumer(reading.consumer, Fetched(self._readings.pop(transfer_id).their_id))

    def forget_ranks(self) -> None:
        self.expire(float("inf"))
        while self._readings:
            _, reading = self._readings.popitem()
            self._to_consumer(reading.consumer, Fetched(reading.their_id))

    def _end(self, lease: _Lease) -> None:
        self._leases.remove(lease)
        self._num_leased -= lease.size
        self._kv_cache.free(lease.allocation)
