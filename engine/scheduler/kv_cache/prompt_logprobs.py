"""The logprobs of prompts, by block. Without them a request for those could make no use of the prefix cache."""

from tailrace.engine.scheduler.kv_cache.hashes import BlockHashes
from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.generation import Logprob
from tailrace.ipc.lru import LruCache
from tailrace.ipc.settings import TOKENS_PER_BLOCK

_MAX_BYTES = 2**25  # half a million tokens with one top logprob each
_ENTRY_OVERHEAD_BYTES = 320
_decode = Decoder[list[Logprob]](list[Logprob]).decode


class PromptLogprobCache:
    """A prompt's logprobs begin at its second token, so the first block has one fewer than the others."""

    def __init__(self) -> None:
        self._blocks = LruCache[tuple[bytes, int], bytes](_MAX_BYTES)  # by hash, and the number of top logprobs

    def num_reusable(self, hashes: BlockHashes, num_top: int) -> int:
        """In tokens. A token's logprob comes from computing the one before it, so the last known block is run again."""
        keys = self._keys(hashes, num_top, len(hashes.prompt.token_ids))
        num_known = next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))
        return max(0, num_known - 1) * TOKENS_PER_BLOCK

    def read(self, hashes: BlockHashes, num_top: int, num_cached: int) -> list[Logprob]:
        """Those that computing so many tokens gives."""
        keys = self._keys(hashes, num_top, num_cached + TOKENS_PER_BLOCK if num_cached else 0)
        return [logprob for key in keys for logprob in _decode(self._blocks.get(key) or b"")][:num_cached]

    def write(self, hashes: BlockHashes, num_top: int, logprobs: list[Logprob], num_written: int) -> None:
        """The blocks that the logprobs after the first `num_written` complete."""
        keys = self._keys(hashes, num_top, len(logprobs) + 1)
        for index in range((num_written + 1) // TOKENS_PER_BLOCK, len(keys)):
            data = encode(logprobs[max(0, index * TOKENS_PER_BLOCK - 1) : (index + 1) * TOKENS_PER_BLOCK - 1])
            self._blocks.put(keys[index], data, len(data) + _ENTRY_OVERHEAD_BYTES)

    def _keys(self, hashes: BlockHashes, num_top: int, num_tokens: int) -> list[tuple[bytes, int]]:
        return [(block_hash, num_top) for block_hash in hashes.first(num_tokens // TOKENS_PER_BLOCK)]
