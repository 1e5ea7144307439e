"""A rank's host time for a decode step, with a model that costs nothing: `python -m bench.rank_host`.

On a GPU this is the time in which the device could stand idle. The forward pass and the draw return ready tensors.
The penalties' arithmetic on the logits is the device's work too, so it is timed apart.
"""

import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from bench.parts import run_parts
from bench.report import spread, table
from tailrace.engine.distributed.group import SingleRank
from tailrace.engine.executor.executor import Executor
from tailrace.engine.executor.input_batch import InputBatch
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling import penalties
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.ipc.generation import Sampling
from tailrace.ipc.plans import Capacity, NewSequence, Plan, blocks_for

VOCAB_SIZE, MAX_MODEL_LEN, NUM_STEPS = 32_000, 131_072, 64
PENALTIES = Sampling(repetition_penalty=1.1, frequency_penalty=0.1)


@dataclass(frozen=True)
class Load:
    name: str
    num_sequences: int
    sampling: Sampling
    longest: int = 512  # one sequence's context; the others have about 512 tokens
    turnover: bool = False  # in each step the oldest sequence ends and another starts


LOADS = [
    Load("1, greedy", 1, Sampling(temperature=0)),
    Load("1", 1, Sampling()),
    Load("1, penalties", 1, PENALTIES),
    Load("256", 256, Sampling()),
    Load("256, one context of 128,000", 256, Sampling(), 128_000),
    Load("256, penalties", 256, PENALTIES),
    Load("256, penalties, one context of 128,000", 256, PENALTIES, 128_000),
    Load("256, one replaced in each step", 256, Sampling(), turnover=True),
]


class FreeModel:
    """Stands in for both the model and the back end."""

    device, vocab_size = torch.device("cpu"), VOCAB_SIZE

    def __init__(self, num_rows: int) -> None:
        self.backend, self.group, self.cache_specs = self, SingleRank(), ()
        self._hidden, self._logits = torch.zeros(num_rows, 1), torch.zeros(num_rows, VOCAB_SIZE)
        self._draws = iter(torch.randint(VOCAB_SIZE, (NUM_STEPS + 1, num_rows)).unbind())

    def forward(self, *_: object) -> Tensor:
        return self._hidden

    embed = forward

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits

    def sample(self, *_: Tensor) -> Tensor:
        return next(self._draws)


def new_executor(num_sequences: int) -> Executor:
    free: Any = FreeModel(num_sequences)
    runner = ModelRunner(
        free, InputBatch(num_sequences, MAX_MODEL_LEN), Capacity(num_blocks=0, max_num_batched_tokens=0)
    )
    return Executor(runner, Sampler(free, num_sequences, VOCAB_SIZE, []))


def plans(load: Load) -> Iterator[Plan]:
    """Every prompt is in the cache but for its last token, so each row decodes from the first step on."""
    random, ids, lengths = np.random.default_rng(0), count(), dict[int, int]()
    for step in range(NUM_STEPS + 1):
        plan = Plan(0, step, num_tokens=[1] * load.num_sequences, num_drafts=[0] * load.num_sequences)
        if load.turnover and lengths:
            plan.ended = [min(lengths)]
            del lengths[min(lengths)]
        for index in lengths:
            lengths[index] += 1
            if blocks_for(lengths[index]) > blocks_for(lengths[index] - 1):
                plan.new_blocks.append((index, 0, [0]))
        while len(lengths) < load.num_sequences:
            index = next(ids)
            length = lengths[index] = 512 + index % 16 if index else load.longest
            plan.new_blocks.append((index, 0, [0] * blocks_for(length)))
            new = NewSequence(
                sequence_id=index,
                request_id=index,
                choice=0,
                sample=0,
                seed=index,
                token_ids=random.integers(VOCAB_SIZE, size=length).tolist(),
                num_prompt_tokens=length,
                num_cached_tokens=length - 1,
                sampling=load.sampling,
            )
            plan.started.append(new)
        plan.sequence_ids = list(lengths)
        yield plan


@torch.inference_mode()
def measure(load: Load) -> tuple[float, float]:
    """The median step's microseconds on the host, and in the penalties' arithmetic."""
    executor, penalize_rows = new_executor(load.num_sequences), penalties.penalize_rows
    host: list[float] = []
    device: list[float] = []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        penalize_rows(*arguments)
        device[-1] += time.perf_counter() - began

    with patch.object(penalties, "penalize_rows", timed):
        for plan in list(plans(load)):
            device.append(0)
            began = time.perf_counter()
            executor.run(plan)
            host.append(time.perf_counter() - began - device[-1])
    return 1e6 * median(host[1:]), 1e6 * median(device[1:])


def decode(num_runs: int) -> Iterator[str]:
    torch.set_num_threads(1)
    gc.freeze()  # as a rank does
    runs = {load.name: [measure(load) for _ in range(num_runs)] for load in LOADS}
    lines = ([name, *map(spread, zip(*each, strict=True))] for name, each in runs.items())
    yield table(["Sequences", "Host, µs a step", "Penalties' arithmetic, µs"], lines)


if __name__ == "__main__":
    run_parts(__doc__, {"decode": decode})
