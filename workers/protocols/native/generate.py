"""The `generate` route: one prompt or conversation in, deltas out. The Python API and plain ZeroMQ clients use it.

The OpenAI routes read the fields that it shares with them, so each means the same on all three.
"""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tailrace.ipc.deltas import PostProcessor
from tailrace.ipc.generation import Grammar
from tailrace.plugins.formatter import Formatter
from tailrace.workers.chat.conversation import Conversation
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.protocols.native.formatter import NativeFormatter
from tailrace.workers.protocols.native.post_processor_formatter import PostProcessorFormatter
from tailrace.workers.protocols.openai.chat import ChatRequest, chat
from tailrace.workers.protocols.openai.completions import CompletionRequest, completions
from tailrace.workers.protocols.trtllm.adapter import bind_post_processor

Json = dict[str, Any]


class Generate(Struct, kw_only=True):
    """The fields that the OpenAI routes lack, or read otherwise."""

    prompt: str | list[int] | None = None
    adapter: str | None = None  # unlike an unknown `model`, never the base model: see `workers.lora`
    priority: int | None = None  # see `workers.priority`
    stream: bool = True
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    logprobs: int | None = None
    grammar: Grammar | None = None
    output_formatter: str | None = None
    post_processor: PostProcessor | None = None


_OWN = frozenset(Generate.__struct_fields__)
_OF_OPENAI_RESPONSES = {"echo", "stream_options", "top_logprobs", "return_token_ids", "return_tokens_as_token_ids"}
_NOT_SHARED = _OF_OPENAI_RESPONSES | {"prompt_token_ids"}
_WITH_PROMPT = _OWN.union(CompletionRequest.__struct_fields__) - _NOT_SHARED
_WITH_MESSAGES = _OWN.union(ChatRequest.__struct_fields__, Conversation.__struct_fields__) - _NOT_SHARED


def generate(call: Call, context: Context) -> Job:
    asked, body = call.read(Generate), call.body
    is_chat = "messages" in body
    if is_chat == (asked.prompt is not None):
        raise ValueError("give either prompt or messages")
    if unknown := body.keys() - (_WITH_MESSAGES if is_chat else _WITH_PROMPT):
        raise ValueError(f"unknown field `{min(map(str, unknown))[:100]}`")
    call.body = _as_openai(asked, body)
    try:
        job = (chat if is_chat else completions)(call, context)
    finally:  # the handler may be started again
        call.body = body
    job.id = f"gen-{call.key}"
    if context.settings.output_filter and asked.logprobs == 0 and job.num_samples > job.n:
        # The Python API ranks `best_of` by these. They list no other token, and `best_of` has the ranks compute them.
        job.sampling = replace(job.sampling, logprobs=None)
    if asked.output_formatter is not None:
        if asked.post_processor is not None:
            raise ValueError("give either output_formatter or post_processor")
        job.formatter = _named_formatter(asked.output_formatter, context)
        return job
    is_live = asked.stream and job.num_samples == job.n
    native = job.formatter = NativeFormatter(asked.stream_interval if is_live else math.inf, asked.logprobs is not None)
    if asked.post_processor is not None and (bound := bind_post_processor(asked.post_processor, job, call, context)):
        job.formatter = PostProcessorFormatter(native, *bound)
    return job


def _as_openai(asked: Generate, body: Json) -> Json:
    fields = {"max_tokens": None, "stream": asked.stream} | {name: body[name] for name in body.keys() - _OWN}
    if asked.prompt is not None:
        fields |= {"prompt": asked.prompt, "logprobs": asked.logprobs}
    else:
        fields |= {"logprobs": asked.logprobs is not None, "top_logprobs": asked.logprobs}
    if grammar := asked.grammar:
        if fields.get("structured_outputs"):
            raise ValueError("give either grammar or structured_outputs")
        value = _choices(grammar.text) if grammar.kind == "choice" else grammar.text
        fields["structured_outputs"] = {grammar.kind.removesuffix("_schema"): value}
    return fields


def _choices(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError:
        raise ValueError("the text of a grammar of the kind choice must be a JSON list of strings") from None


def _named_formatter(name: str, context: Context) -> Formatter:
    registered = context.plugins.registered.get(name)
    if isinstance(registered, type) and issubclass(registered, Formatter):
        return registered()
    return context.plugins.new_formatter(name)
