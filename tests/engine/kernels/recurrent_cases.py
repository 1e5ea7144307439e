"""Seeded recurrent operations, and sequences to run through them a few tokens at a time."""

from dataclasses import dataclass, fields, replace

import torch

from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.recurrent import ConvSpec, GatedNormSpec, ScanSpec
from tests.engine.kernels.cases import normal

SPARE_COLUMNS = 16  # of `projected`, which the operation must not read
SPARE_STATE = 16  # at the end of a slot, which it must not write


def on_device(spec, backend):
    tensors = {each.name: value for each in fields(spec) if torch.is_tensor(value := getattr(spec, each.name))}
    return replace(spec, **{name: tensor.to(backend.device) for name, tensor in tensors.items()})


@dataclass
class Conv:
    width: int
    channels: int
    is_gated: bool = False
    state_offset: int = 0

    def __post_init__(self):
        self.spec = ConvSpec(normal(self.width, self.channels), normal(self.channels), self.is_gated, self.state_offset)
        self.input_width = (1 + 2 * self.is_gated) * self.channels + SPARE_COLUMNS
        self.state_size = self.state_offset + self.spec.state_size

    def __call__(self, backend, rows, cache, batch):
        return backend.recurrent.causal_conv(rows, on_device(self.spec, backend), cache, batch)


@dataclass
class Scan:
    """Its heads range from those that forget at once to those that hardly do."""

    kind: str
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    step_limits: tuple = (0.0, float("inf"))

    def __post_init__(self):
        sizes, rates = (self.key_heads, self.key_dim, self.value_dim), torch.logspace(-2, 2.5, self.heads)
        self.spec = ScanSpec(*sizes, rates, torch.linspace(-6, 1, self.heads), SPARE_COLUMNS, self.step_limits)
        self.input_width = self.spec.qkv_width + SPARE_COLUMNS + 2 * self.heads
        self.state_size = self.spec.state_size

    def __call__(self, backend, rows, cache, batch):
        qkv, projected = (part.contiguous() for part in rows.tensor_split([self.spec.qkv_width], dim=1))
        spec, skips = on_device(self.spec, backend), normal(self.heads).to(backend.device)
        if self.kind == "delta":
            return backend.recurrent.delta_rule(qkv, projected, spec, cache, batch)
        return backend.recurrent.mamba2(qkv, projected, skips, spec, cache, batch)


OPERATIONS = {
    "conv": Conv(4, 530, state_offset=7),
    "gated conv": Conv(3, 21, is_gated=True),
    "conv of width 1": Conv(1, 16),
    "delta rule": Scan("delta", 2, 1, 128, 32),
    "delta rule, odd sizes": Scan("delta", 6, 2, 10, 19),
    "mamba-2": Scan("mamba", 2, 2, 16, 80),
    "mamba-2, odd sizes and limits": Scan("mamba", 3, 1, 7, 5, (0.01, 0.9)),
}
GATED_NORMS = {
    "by head": GatedNormSpec(1 + normal(96) / 4, 32, 1e-2, 5, gates_first=False),
    "by group": GatedNormSpec(1 + normal(2 * 1100) / 4, 1100, 1e-2, 0, gates_first=True),
    "only the gate": GatedNormSpec(None, 21, 1e-2, 3, gates_first=True),
}


def gated_norm(backend, spec):
    width = spec.group_size if spec.weight is None else len(spec.weight)
    x, projected = normal(3, width), normal(3, spec.gate_column + width + SPARE_COLUMNS, seed=1) * 4
    x, projected = (each.bfloat16().to(backend.device, backend.dtype) for each in (x, projected))
    return backend.recurrent.gated_norm(x, projected, on_device(spec, backend)).float().cpu()


class RecurrentSequences:
    """Seeded sequences of the given lengths, on a cache whose unwritten slots hold NaN."""

    def __init__(self, backend, operation, lengths, num_slots=24):
        self.backend, self.operation = backend, operation
        self.rows = [normal(length, operation.input_width, seed=seed).bfloat16() for seed, length in enumerate(lengths)]
        self.cache = backend.new_state_cache(num_slots, operation.state_size + SPARE_STATE)
        self.cache.states[1:24] = torch.nan

    def step(self, *parts):
        """Each part is a sequence's number, its span, its source, and the targets of its last tokens."""
        spans = [span for _, span, _, _ in parts]
        targets = [slot for _, span, _, last in parts for slot in [0] * (len(span) - len(last)) + last]
        states = {"state_sources": [source for _, _, source, _ in parts], "state_targets": targets}
        batch = paged_batch(spans, [[0] * 16] * len(parts), **states, device=self.backend.device)
        rows = torch.cat([self.rows[number][span.start : span.stop] for number, span, _, _ in parts])
        output = self.operation(self.backend, rows.to(self.backend.device, self.backend.dtype), self.cache, batch)
        return output.float().cpu()


LENGTHS = [24, 6, 3]
# Prompts, with a state saved on the way; drafts, a sequence with no rows, and a fork from the saved state; then
# decoding from the last accepted draft, with two sequences on one source.
STORY = [
    [(0, range(19), 0, [4, 0, 1]), (1, range(1), 0, [2]), (2, range(2), 0, [3])],
    [(0, range(19, 22), 1, [1, 5, 6]), (1, range(1, 1), 2, []), (2, range(2, 3), 3, []), (0, range(17, 20), 4, [7])],
    [(0, range(21, 22), 5, [5]), (1, range(1, 6), 2, [8]), (1, range(1, 2), 2, [9]), (0, range(20, 21), 7, [7])],
    [(0, range(22, 24), 5, [5])],
]


def tell_story(backend, operation):
    """All its results, and which elements of the cache were never written."""
    sequences = RecurrentSequences(backend, operation, LENGTHS)
    results = torch.cat([sequences.step(*parts) for parts in STORY])
    assert not sequences.cache.states[0].any()
    return results, sequences.cache.states.isnan().cpu()
