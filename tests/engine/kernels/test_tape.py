import pytest
import torch

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import Sequences, attention_spec, normal

WIDTH = 64
SPEC = attention_spec((0, 0), 32, rotary_dim=32)
STEPS = [[3, 0], [1, 1], [0, 2], [2, 1], [70, 1], [1, 1], [1, 0], [0, 1], [1, 2]]


class Layers:
    """Two decoder layers, with a stand-in for an all-reduce that answers in a buffer of its own."""

    def __init__(self, backend):
        self.backend, self.passes = backend, 0
        self.qkv, self.output = backend.pack(normal(128, WIDTH) / 8), backend.pack(normal(WIDTH, WIDTH) / 8)
        self.norm, reused = normal(WIDTH), torch.empty(100, WIDTH)
        self.double = backend.replayed(lambda x: torch.add(x, x, out=reused[: len(x)]))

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
def test_a_replay_gives_the_same_bits_without_running_the_model_code(mode):
    backend = CpuBackend("portable", 2)
    layers = Layers(backend)
    expected = run(backend, layers.forward)
    replayable = backend.replayable(layers.forward)
    for _ in range(2):  # the second time, with new caches
        layers.passes = 0
        with mode():
            assert torch.equal(run(backend, replayable), expected)
        assert layers.passes == len({sum(counts) for counts in STEPS})


def test_a_pass_that_fails_leaves_no_tape():
    backend = CpuBackend("portable", 1)
    layers = Layers(backend)
    replayable = backend.replayable(layers.forward)
    with pytest.raises(IndexError):
        replayable(normal(3, WIDTH), Sequences(backend, SPEC, [80]).batch([3]), [backend.new_cache(0, 1, 32)])
    assert torch.equal(run(backend, replayable), run(backend, layers.forward))
