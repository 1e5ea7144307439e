"""Steps on made-up tokens, at start-up, to learn what real ones will cost. They write only to the spare block."""

import time

from tailrace.engine.executor.device_copy import Fence
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.executor.sequence import Row, Sequence
from tailrace.engine.executor.spec_decode.drafter import StepCost
from tailrace.engine.kernels import TOKENS_PER_BLOCK
from tailrace.ipc.generation import Sampling
from tailrace.ipc.plans import NewSequence, blocks_for


def warm_up(
    runner: ModelRunner, num_tokens: int, num_draws: int, max_model_len: int, reports_processed: bool = False
) -> None:
    """Afterwards every kernel is compiled, and the allocator holds all that a step needs besides the cache."""
    runner.logits(runner.forward([_row(runner, 1)]))  # a single token has kernels of its own
    new = _made_up(1, Sampling(top_p=0.9, logprobs=1))
    lengths = [min(max_model_len, num_tokens - start) for start in range(0, num_tokens, max_model_len)]
    hidden = runner.forward([_row(runner, length) for length in lengths])
    logits = runner.logits(hidden[:num_draws])
    if runner.group.rank == 0:
        sampler = Sampler(runner.backend, [], reports_processed=reports_processed)
        sampler.start(new)
        sampler.draw([_row(runner, 1)] * len(logits), logits)
    Fence(runner.device).wait()


def measure_step_cost(runner: ModelRunner, max_model_len: int) -> StepCost:
    """The best of a few tries, since other processes are starting too."""
    many = min(TOKENS_PER_BLOCK, max_model_len)
    tries = [(_seconds(runner, 1), _seconds(runner, many)) for _ in range(4)]
    one, several = (min(column) for column in zip(*tries, strict=True))
    # The bounds are the ratios of arithmetic to bandwidth that machines have; a measurement beyond them is noise.
    per_token = min(max((several - one) / max(many - 1, 1), one / 256), one / 3)
    return StepCost(one - per_token, per_token)


def _seconds(runner: ModelRunner, num_tokens: int) -> float:
    began = time.perf_counter()
    runner.logits(runner.forward([_row(runner, num_tokens)]))
    Fence(runner.device).wait()
    return time.perf_counter() - began


def _row(runner: ModelRunner, num_tokens: int) -> Row:
    sequence = Sequence(_made_up(num_tokens, Sampling()))
    sequence.blocks.extend([runner.spare_block] * blocks_for(num_tokens))
    return Row(sequence, 0, sequence.token_ids, True, [])


def _made_up(num_tokens: int, sampling: Sampling) -> NewSequence:
    return NewSequence(
        sequence_id=0,
        request_id=0,
        choice=0,
        sample=0,
        seed=0,
        token_ids=[0] * num_tokens,
        num_prompt_tokens=num_tokens,
        num_cached_tokens=0,
        sampling=sampling,
    )
