"""The options of attention and of its norms, as the records that the kernels read."""

import struct
from itertools import accumulate

import torch
from torch import Tensor, int32

from tailrace.engine.kernels.backend import AttentionSpec, SplitNorm
from tailrace.engine.kernels.cpu.addresses import address_of, address_or_null

NO_WINDOW = 1 << 31


def split_norm_records(norms: tuple[SplitNorm, ...], length: int) -> bytes:
    """An array of `SplitNorm` of csrc/norm.h, for rows of `length`."""
    records = b""
    for norm in norms:
        width, counted = len(norm.weight), norm.counted
        if not 0 <= norm.start <= counted.start <= counted.stop <= norm.start + width <= length:
            raise ValueError(f"the columns of a split norm are not among the {length} that there are")
        fields = norm.start, width, counted.start, len(counted), norm.size, norm.eps
        records += struct.pack("P5qd", address_of(norm.weight, (width,)), *fields)
    return records


def spec_record(spec: AttentionSpec) -> tuple[bytes, Tensor]:
    """A `Spec` of csrc/attention.h, and the table of heads that it points to."""
    group_sizes = map(spec.kv_head_of.count, range(spec.num_kv_heads))
    first_heads = torch.tensor([0, *accumulate(group_sizes)], dtype=int32)
    rotary, norms = (0, 0, 0), (0, 0, 0.0)
    if spec.rotary is not None:
        positions, rotary_dim = spec.rotary.shape
        rotary = address_of(spec.rotary, (positions, rotary_dim)), positions, rotary_dim
    if norm := spec.head_norm:
        norms = address_of(norm.query_weight, (spec.head_dim,)), address_of(norm.key_weight, (spec.head_dim,)), norm.eps
    scales = (0, 0)
    if spec.query_scales is not None:
        scales = address_of(spec.query_scales, (len(spec.query_scales),)), len(spec.query_scales)
    sinks = address_or_null(spec.sinks, (spec.num_heads,))
    vectors = sinks, address_or_null(spec.cache_scales, (spec.num_kv_heads, 2))
    numbers = spec.scale, spec.logit_cap or 0, spec.window or NO_WINDOW
    flags = bool(norm and norm.norms_values), spec.is_chunked, spec.sees_ahead, spec.has_gate, spec.writes_cache
    fields = first_heads.data_ptr(), *rotary, *norms, *scales, *vectors, *numbers, *flags
    return struct.pack("2P2q2PdPq2P2d6q", *fields), first_heads
