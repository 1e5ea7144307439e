"""Which rank holds what. The shares of a dimension are contiguous, in rank order, and never empty."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor

from tailrace.engine.kernels.quantized import Weight

FEWER_RANKS = "lower --tensor-parallel-size"
TILE_WIDTH = 32  # kernels work on whole tiles, so a share of any other width wastes part of its last one
Features = range | list[range] | Tensor  # one run of them, several runs in any order, or their indices


def split(
    count: int, num_ranks: int, what: str, *, multiple: int = 1, preferred: int = 1, remedy: str = FEWER_RANKS
) -> list[range]:
    """Near-equal shares, always cut at multiples of `multiple`, and of `preferred` too if each rank then gets one."""
    if math.ceil(count / multiple) < num_ranks:
        groups = f", quantized in groups of {multiple}," if multiple > 1 else ""
        raise ValueError(f"cannot share {count} {what}{groups} among {num_ranks} ranks: {remedy}")
    both = math.lcm(multiple, preferred)
    unit = both if count >= both * num_ranks else multiple
    each, spare = divmod(math.ceil(count / unit), num_ranks)
    bounds = [min(count, (rank * each + min(rank, spare)) * unit) for rank in range(num_ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def split_inputs(weight: Weight, num_ranks: int, what: str, remedy: str = FEWER_RANKS) -> list[range]:
    """Each rank's columns of a weight, for `take_inputs`."""
    multiple = 1 if isinstance(weight, Tensor) else weight.column_multiple
    return split(weight.shape[1], num_ranks, what, multiple=multiple, preferred=TILE_WIDTH, remedy=remedy)


def take_inputs(weight: Weight, columns: range, module: str) -> tuple[Weight, range | Tensor]:
    """A weight of just these columns, with no `order`; and the inputs that they multiply."""
    if isinstance(weight, Tensor):
        return weight[:, columns.start : columns.stop], columns
    multiple = weight.column_multiple
    if any(edge % multiple and edge != weight.columns for edge in (columns.start, columns.stop)):
        problem = f"the ranks would cut through a group of {multiple} inputs of {module}, which are quantized together"
        raise ValueError(f"{problem}: change --tensor-parallel-size")
    own = weight.take_columns(columns)
    return (own, columns) if own.order is None else (replace(own, order=None, inputs=len(columns)), own.order)


def as_index(own: Features) -> slice | list[int] | Tensor:
    if isinstance(own, range):
        return slice(own.start, own.stop)
    return own if isinstance(own, Tensor) else [feature for run in own for feature in run]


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
