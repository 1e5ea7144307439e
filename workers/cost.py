"""What a job will cost in memory, over all processes. It is the same sum whichever route made the job.

The figures are rounded up from what the objects take in CPython, and include the copies made on the way.
"""

from dataclasses import dataclass
from typing import Any

from tailrace.ipc.pooling import Pooling
from tailrace.workers.account import BYTES_PER_PIXEL_BYTE
from tailrace.workers.job import Call, Job, PoolingJob

_BYTES_PER_BODY_VALUE = 64  # a number of two characters becomes an object, and a place in a list
_BYTES_PER_CHOICE = 4096
_BYTES_PER_PROMPT_TOKEN = 32  # its id in each process, its share of the hashes, and its text
_BYTES_PER_ECHOED_TOKEN = 32
_BYTES_PER_OUTPUT_TOKEN = 96
_BYTES_PER_PROMPT_LOGPROB = 384  # once for the prompt, and again for each choice that is held at once
_BYTES_PER_SENT_PROMPT_LOGPROB = 96
_BYTES_PER_LOGPROB = 256
_BYTES_PER_SENT_LOGPROB = 24  # it stays in the log alone


@dataclass(frozen=True, slots=True)
class Cost:
    """In bytes."""

    inputs: int  # the prompts and the choices
    images: int
    echoes: int  # the prompts, where each choice repeats its own
    prompt_logprobs: int
    per_scored_token: int  # of a prompt with logprobs, as it is written for one choice
    per_token: int  # of output
    holds_output: bool  # until the response ends


def cost_of(job: Job) -> Cost:
    sampling, formatter = job.sampling, job.formatter
    holds_output = not (job.stream and formatter._forgets_deltas and job.num_samples == job.n)
    num_tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
    arrays = (array for prompt in job.prompts for image in prompt.images for array in image.arrays.values())
    inputs = prompts_size(len(job.prompts) * job.num_samples, num_tokens)
    images = sum(len(array.data) for array in arrays) * BYTES_PER_PIXEL_BYTE
    echoes = num_tokens * job.n * _BYTES_PER_ECHOED_TOKEN if formatter._repeats_prompt else 0
    per_choice = _BYTES_PER_PROMPT_LOGPROB if holds_output else _BYTES_PER_SENT_PROMPT_LOGPROB
    num_scores = _per_position(sampling.prompt_logprobs)
    scores = num_tokens * num_scores * (_BYTES_PER_PROMPT_LOGPROB + job.n * per_choice)
    per_logprob = _BYTES_PER_LOGPROB if holds_output else _BYTES_PER_SENT_LOGPROB
    per_token = _BYTES_PER_OUTPUT_TOKEN + _per_position(job.num_top_logprobs) * per_logprob
    return Cost(inputs, images, echoes, scores, num_scores * _BYTES_PER_PROMPT_LOGPROB, per_token, holds_output)


def prompts_size(num_choices: int, num_tokens: int) -> int:
    return num_choices * _BYTES_PER_CHOICE + num_tokens * _BYTES_PER_PROMPT_TOKEN


def results_size(job: PoolingJob, pooling: Pooling) -> int:
    """Each result is float32, in the log and in the worker; and the answer is held as its rows and as their sum."""
    return 2 * (len(job.prompts) * 4 * pooling.size + job.answer_bytes)


def num_certain_tokens(job: Job, max_model_len: int) -> int:
    """How many tokens of output the job will have, whatever the model writes."""
    sampling = job.sampling
    is_endless = sampling.ignore_eos and not (job.stop or sampling.stop_token_ids or sampling.grammar)
    most = max_model_len if sampling.max_tokens is None else sampling.max_tokens
    each = most if is_endless else sampling.min_tokens
    return job.num_samples * sum(min(each, max_model_len - len(prompt.token_ids)) for prompt in job.prompts)


def likely_size(call: Call) -> int:
    """Of a body in JSON, before it is decoded. Commas in its strings make this too large, but seldom by much."""
    return len(call.raw_body) + bytes(call.raw_body).count(b",") * _BYTES_PER_BODY_VALUE


def decoded_size(call: Call) -> int:
    try:
        num_values, containers = 0, list[Any]([call.body])
    except ValueError:  # the handler will refuse it in its own way, or read the bytes itself
        return len(call.raw_body)
    while containers:
        container = containers.pop()
        values = container.values() if type(container) is dict else container
        num_values += len(values)
        if not {dict, list}.isdisjoint(map(type, values)):
            containers += [value for value in values if type(value) is dict or type(value) is list]
    return len(call.raw_body) + num_values * _BYTES_PER_BODY_VALUE


def _per_position(num_top: int | None) -> int:
    return 0 if num_top is None else num_top + 1
