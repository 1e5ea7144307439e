"""The scheduler's one door to KV transfer. An engine can be a producer and a consumer at once."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from tailrace.engine.scheduler.kv_cache.manager import KvCacheManager
from tailrace.engine.scheduler.kv_transfer.consumer import KvConsumer
from tailrace.engine.scheduler.kv_transfer.producer import KvProducer
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.engine.scheduler.sequence import Request, Sequence
from tailrace.ipc.codec import encode
from tailrace.ipc.kv_transfer import Piece, RankDone


@dataclass(frozen=True)
class OtherEngines:
    """How messages reach other engines."""

    to_consumer: Callable[[bytes, object], object]
    to_producer: Callable[[str, object], object]
    fingerprint: bytes  # of the configuration: engines with different ones find none of each other's prompts
    checkpoint: str = ""  # see `Fetch`


class KvConnector:
    """Hands the events of requests and ranks to the producer and the consumer."""

    def __init__(
        self, kv_cache: KvCacheManager, ranks: Ranks, others: OtherEngines, start: Callable[[Request], None]
    ) -> None:
        self.producer = KvProducer(kv_cache, ranks, others.to_consumer, others.checkpoint)
        self.consumer = KvConsumer(kv_cache, ranks, others.to_producer, others.checkpoint, start)
        self._fingerprint = others.fingerprint
        self._start = start

    def start_or_fetch(self, request: Request, now: float) -> None:
        producer, request.submit.kv_producer = request.submit.kv_producer, None  # a lease is good for one fetch
        if producer is None:
            self._start(request)
        else:
            self.consumer.fetch(request, producer, self._digest(request), now)

    def on_prefilled(self, sequence: Sequence, now: float) -> None:
        if sequence.request.submit.is_kv_producer and sequence.choice == 0:
            self.producer.hold(self._digest(sequence.request), sequence, now)

    def from_rank(self, message: Piece | RankDone) -> None:
        self.producer.from_rank(message)
        if isinstance(message, RankDone):
            self.consumer.from_rank(message)

    def expire(self, now: float) -> None:
        self.producer.expire(now)
        self.consumer.expire(now)

    def forget_ranks(self) -> None:
        self.producer.forget_ranks()
        self.consumer.forget_ranks()

    def _digest(self, request: Request) -> bytes:
        prompt = request.submit.prompts[0]
        images = [(image.digest, image.positions) for image in prompt.images]
        token_ids = prompt.token_ids.tolist()  # the other engine may be of a release that knows no packed ids
        return sha256(encode([self._fingerprint, request.submit.cache_salt, token_ids, images])).digest()
