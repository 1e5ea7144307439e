"""A rank's host time for a decode step, with a model that costs nothing: `python -m bench.rank_host`.

A step goes as on a GPU: from the plan's bytes, through a graph's buffers, overlapped with the step before, to the
result's bytes. The forward pass and the draw return ready tensors. The arithmetic of the penalties and of the search
for NaN is the device's work too, so their torch calls are all made, but on a single entry.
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
from tailrace.engine.executor.sampling import penalties, sampler
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.kernels import TOKENS_PER_BLOCK, LayerCache
from tailrace.engine.kernels.plain import PlainCache
from tailrace.ipc.cache_spec import Full, Window
from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.generation import Sampling
from tailrace.ipc.plans import Capacity, NewSequence, Plan, blocks_for
from tailrace.ipc.token_ids import pack

VOCAB_SIZE, MAX_MODEL_LEN, WINDOW, NUM_STEPS = 32_000, 131_072, 1024, 64
PENALTIES = Sampling(repetition_penalty=1.1, frequency_penalty=0.1)


@dataclass(frozen=True)
class Load:
    name: str
    num_sequences: int
    sampling: Sampling
    longest: int = 512  # one sequence's context; the others have about 512 tokens
    turnover: bool = False  # in each step the oldest sequence ends and another starts
    num_groups: int = 1  # of layers; all but the first have a window
    has_states: bool = False


LOADS = [
    Load("1, greedy", 1, Sampling(temperature=0)),
    Load("1", 1, Sampling()),
    Load("1, penalties", 1, PENALTIES),
    Load("256", 256, Sampling()),
    Load("256, one context of 128,000", 256, Sampling(), 128_000),
    Load("256, penalties", 256, PENALTIES),
    Load("256, penalties, one context of 128,000", 256, PENALTIES, 128_000),
    Load("256, one replaced in each step", 256, Sampling(), turnover=True),
    Load("256, recurrent state", 256, Sampling(), has_states=True),
    Load("256, six groups of layers", 256, Sampling(), num_groups=6),
    Load("256, six groups, penalties, one context of 128,000", 256, PENALTIES, 128_000, num_groups=6),
]


class FreeModel:
    """Stands in for both the model and the back end."""

    device, vocab_size = torch.device("cpu"), VOCAB_SIZE
    tower = short_context = lora = pooling_head = None

    def __init__(self, num_rows: int, num_groups: int) -> None:
        self.backend, self.group = self, SingleRank()
        self.cache_specs = [Full(((0, 1),), 1), *[Window(((0, 1),), 1, WINDOW)] * (num_groups - 1)]
        self._hidden, self._logits = torch.zeros(num_rows, 1), torch.zeros(num_rows, VOCAB_SIZE)
        self._draws = iter(torch.randint(VOCAB_SIZE, (NUM_STEPS + 1, num_rows)).unbind())

    def layer_bytes_per_token(self, *_: object) -> int:
        return 1

    def new_cache(self, *_: object) -> LayerCache:
        return PlainCache(*torch.zeros(2, 1, 1, TOKENS_PER_BLOCK, 1))

    def forward(self, *_: object) -> Tensor:
        return self._hidden

    embed = forward

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits

    def sample(self, *_: Tensor) -> Tensor:
        return next(self._draws)


def new_executor(load: Load) -> Executor:
    free: Any = FreeModel(load.num_sequences, load.num_groups)
    capacity = Capacity(num_blocks=0, windows=(None, *[WINDOW] * (load.num_groups - 1)), max_num_batched_tokens=0)
    runner = ModelRunner(free, InputBatch(load.num_sequences, MAX_MODEL_LEN, load.num_groups), capacity)
    runner.capture_graphs(lambda run: run, load.num_sequences)
    return Executor(runner, Sampler(free, load.num_sequences, VOCAB_SIZE, []))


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
                plan.new_blocks += [(index, group, [0]) for group in range(load.num_groups)]
        while len(lengths) < load.num_sequences:
            index = next(ids)
            length = lengths[index] = 512 + index % 16 if index else load.longest
            plan.new_blocks += [(index, group, [0] * blocks_for(length)) for group in range(load.num_groups)]
            new = NewSequence(
                sequence_id=index,
                request_id=index,
                choice=0,
                sample=0,
                seed=index,
                token_ids=pack(random.integers(VOCAB_SIZE, size=length).tolist()),
                num_prompt_tokens=length,
                num_cached_tokens=length - 1,
                sampling=load.sampling,
            )
            plan.started.append(new)
        plan.sequence_ids = list(lengths)
        if load.has_states:
            plan.state_sources = list(range(1, 1 + len(lengths)))
            plan.state_targets = [(row, length, 1 + row) for row, length in enumerate(lengths.values())]
        yield plan


@torch.inference_mode()
def measure(load: Load) -> float:
    """The median step's microseconds."""
    executor, penalize_rows = new_executor(load), penalties.penalize_rows
    decode_plan, running, seconds = Decoder(Plan).decode, None, []
    one_entry = torch.zeros(1, 1), torch.tensor([[0.0, 0, 1, 0]]), torch.tensor([[1], [0]]), 1
    row_peaks, one_column = sampler.row_peaks, torch.zeros(load.num_sequences, 1)
    with (
        patch.object(penalties, "penalize_rows", lambda *_: penalize_rows(*one_entry)),
        patch.object(sampler, "row_peaks", lambda _: row_peaks(one_column)),
    ):
        for frame in list(map(encode, plans(load))):
            began = time.perf_counter()
            launched = executor.launch(decode_plan(frame))
            if running:
                encode(executor.collect(running))
            running = executor.sample(launched)
            seconds.append(time.perf_counter() - began)
    return 1e6 * median(seconds[1:])


def decode(num_runs: int) -> Iterator[str]:
    torch.set_num_threads(1)
    gc.freeze()  # as a rank does
    rows = [[load.name, spread([measure(load) for _ in range(num_runs)])] for load in LOADS]
    yield table(["Sequences", "Host, µs a step"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"decode": decode})
