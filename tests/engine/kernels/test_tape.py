from functools import partial

import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.tape import TapeError
from tests.engine.kernels.cases import TWIN, Sequences, attention_spec, normal

WIDTH = 64
SPEC = attention_spec((0, 0), 32, rotary_dim=32)
STEPS = [[3, 0], [1, 1], [0, 2], [2, 1], [70, 1], [1, 1], [1, 0], [0, 1], [1, 2]]


class Layers:
    """Two decoder layers, with a stand-in for an all-reduce that answers in a buffer of its own."""

    def __init__(self, backend):
        self.backend, self.passes = backend, 0
        self.qkv, self.output = backend.pack(normal(128, WIDTH) / 8), backend.pack(normal(WIDTH, WIDTH) / 8)
        self.norm, reused = normal(WIDTH), torch.empty(100, WIDTH)
        self.double = partial(backend.fallback, lambda x: torch.add(x, x, out=reused[: len(x)]))

    def forward(self, hidden, batch, caches):
        self.passes += 1
        backend = self.backend
        x = backend.rms_norm(hidden, self.norm, 1e-5)
        for cache in caches:
            x = backend.attention(backend.linear(x, self.qkv), SPEC, cache, batch)
            x = backend.add_rms_norm(self.double(backend.linear(x, self.output)), hidden, self.norm, 1e-5)
        return x


def run(backend, forward):
    sequences, results = Sequences(backend, SPEC, [80, 80]), []
    caches = [backend.new_cache(10, 1, 32) for _ in range(2)]
    for seed, counts in enumerate(STEPS):
        batch = sequences.batch(counts)
        sequences.done = batch.context_lengths.tolist()
        results.append(forward(normal(sum(counts), WIDTH, seed=seed), batch, caches))
    return torch.cat(results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tape_gives_the_same_bits_without_running_the_model_code(mode):
    backend = CpuBackend("portable", 2)
    layers = Layers(backend)
    expected = run(backend, layers.forward)
    taped = backend.taped(layers.forward)
    for _ in range(2):  # the second time, with new caches
        layers.passes = 0
        with mode():
            assert torch.equal(run(backend, taped), expected)
        assert layers.passes == len({sum(counts) for counts in STEPS})


def test_a_pass_that_fails_leaves_no_tape():
    backend = CpuBackend("portable", 1)
    layers = Layers(backend)
    taped = backend.taped(layers.forward)
    with pytest.raises(IndexError):
        taped(normal(3, WIDTH), Sequences(backend, SPEC, [80]).batch([3]), [backend.new_cache(0, 1, 32)])
    assert torch.equal(run(backend, taped), run(backend, layers.forward))


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda x, batch: x * 2, "mul"),
        (lambda x, batch: x.add_(1), "add_"),
        (lambda x, batch: x[:, :], "__getitem__"),
        (lambda x, batch: torch.zeros(x.shape), "zeros"),
        (lambda x, batch: x.numpy(), "numpy"),
        (lambda x, batch: x.tolist(), "tolist"),
        (lambda x, batch: x.data, "data"),
        (lambda x, batch: x if batch.max_query_length == 1 else None, r"batch\.max_query_length"),
        (lambda x, batch: len(batch.context_lengths), r"batch\.context_lengths"),
    ],
)
def test_what_a_tape_would_leave_out_is_an_error_while_recording(between, cause):
    backend, weight = CpuBackend("portable", 1), normal(WIDTH)

    def forward(hidden, batch, caches):
        return backend.rms_norm(between(backend.rms_norm(hidden, weight, 1e-5), batch), weight, 1e-5)

    with pytest.raises(TapeError, match=cause):
        backend.taped(forward)(normal(3, WIDTH), Sequences(backend, SPEC, [80]).batch([3]), [])
    assert backend.rms_norm(normal(3, WIDTH) * 2, weight, 1e-5).isfinite().all()


def test_a_plain_twin_runs_on_a_tape_with_each_runs_own_batch():
    backend, passes = CpuBackend("portable", 1), []
    qkv, output = backend.pack(normal(128, WIDTH) / 8), backend.pack(normal(WIDTH, WIDTH) / 8)
    cache = TWIN.new_cache(10, 1, 32)

    def forward(hidden, batch, caches):
        passes.append(len(hidden))
        x = backend.fallback(lambda x, batch: TWIN.attention(x, SPEC, cache, batch), backend.linear(hidden, qkv), batch)
        return backend.linear(x, output)

    found = run(backend, backend.taped(forward))
    assert len(passes) == len(set(passes)) < len(STEPS)
    assert torch.equal(found, run(backend, forward))


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x, batch: x[0], r"\[tokens, width\]"), (lambda x, batch: x[:, : batch.max_query_length], "another shape")],
)
def test_a_fallback_must_keep_its_shape(function, cause):
    backend = CpuBackend("portable", 1)
    with pytest.raises(TapeError, match=cause):
        run(backend, backend.taped(lambda hidden, batch, caches: backend.fallback(function, hidden, batch)))


def test_a_taped_pass_attends_over_its_own_batch_alone():
    backend = CpuBackend("portable", 1)
    sequences = Sequences(backend, SPEC, [80])
    other = sequences.batch([3])
    taped = backend.taped(lambda hidden, batch, caches: backend.attention(hidden, SPEC, caches[0], other))
    with pytest.raises(TapeError, match="other than its own"):
        taped(normal(3, 128), sequences.batch([3]), [sequences.cache])
