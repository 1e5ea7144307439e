"""Which rank holds what. The shares of a dimension are contiguous, in rank order, and never empty."""

import math
from dataclasses import dataclass
from itertools import pairwise

TILE_WIDTH = 32  # kernels work on whole tiles, so a share of any other width wastes part of its last one


def split(count: int, num_ranks: int, what: str, *, multiple: int = 1, preferred: int = 1) -> list[range]:
    """Near-equal shares, always cut at multiples of `multiple`, and of `preferred` too if each rank then gets one."""
    if math.ceil(count / multiple) < num_ranks:
        blocks = f" in blocks of {multiple}" if multiple > 1 else ""
        raise ValueError(f"cannot share {count} {what}{blocks} among {num_ranks} ranks: lower --tensor-parallel-size")
    both = math.lcm(multiple, preferred)
    unit = both if count >= both * num_ranks else multiple
    each, spare = divmod(math.ceil(count / unit), num_ranks)
    bounds = [min(count, (rank * each + min(rank, spare)) * unit) for rank in range(num_ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def features(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def shifted(share: range, offset: int) -> range:
    return range(share.start + offset, share.stop + offset)


@dataclass(frozen=True, slots=True)
class HeadShard:
    """A rank's query heads, and the KV heads that they read."""

    queries: range
    kv: range
    kv_head_of: tuple[int, ...]  # for each of the rank's query heads, its KV head, counted from the rank's first


def split_heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> list[HeadShard]:
    heads_per_kv_head = num_heads // num_kv_heads
    shards = []
    for queries in split(num_heads, num_ranks, "attention heads"):
        read = [head // heads_per_kv_head for head in queries]
        shards.append(HeadShard(queries, range(read[0], read[-1] + 1), tuple(head - read[0] for head in read)))
    return shards
