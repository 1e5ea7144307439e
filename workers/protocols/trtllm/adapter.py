"""Runs a TensorRT-LLM post-processor as a formatter. Only what it returns is sent, and as plain data."""

import dataclasses
import inspect
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from tailrace.ipc.codec import encode
from tailrace.ipc.deltas import Added, Postprocessed, PostProcessor
from tailrace.plugins.formatter import Delta, Formatter, Usage
from tailrace.plugins.trtllm import (
    ChatPostprocArgs,
    CompletionPostprocArgs,
    Fields,
    LazyTokenizer,
    PostprocArgs,
    fields_of,
    is_object,
    with_attributes,
)
from tailrace.plugins.trtllm_openai import BUILT_IN
from tailrace.plugins.trtllm_results import GenerationResultBase
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.parsers.chain import Parsing
from tailrace.workers.parsers.dialects import choose_parser
from tailrace.workers.plugins import Plugins
from tailrace.workers.protocols.native.formatter import NativeFormatter
from tailrace.workers.protocols.openai.chat import new_parser

_KIND = "trtllm"
_OURS = BUILT_IN | {kind.__name__: kind for kind in (PostprocArgs, ChatPostprocArgs, CompletionPostprocArgs)}
_encode_result = msgspec.msgpack.Encoder(enc_hook=fields_of).encode


def adopt(thing: Any, plugins: Plugins) -> bool:
    """Subclasses of `PostprocArgs`, and functions whose names end in `post_processor`."""
    is_function = inspect.isfunction(thing) and thing.__name__.endswith("post_processor")
    if not is_function and not _is_args_class(thing):
        return False
    if thing.__name__ in _OURS or plugins.adopted[_KIND].setdefault(thing.__name__, thing) is not thing:
        raise ValueError(f"the name {thing.__name__!r} is taken")
    return True


def attach_post_processor(
    job: Job, native: NativeFormatter, asked: PostProcessor, call: Call, context: Context
) -> None:
    args_class = _find(asked.args_class, "subclass of PostprocArgs", _is_args_class, context)
    args = _rebuild(args_class, asked.args)
    args.num_prompt_tokens = len(job.prompts[0].token_ids)
    args.tokenizer = LazyTokenizer(lambda: context.tokenizer.huggingface)
    if isinstance(args, ChatPostprocArgs) and (job.new_parser is None or (args.tools and not call.body.get("tools"))):
        _attach_parsers(job, args, context)
    if asked.name is not None:
        function = _find(asked.name, "post-processor", _is_function, context)
        result = GenerationResultBase(asked.request_id, Fields(asked.sampling_params), job.n)
        job.formatter = PostProcessorFormatter(native, result, partial(function, result, args))
        job.runs_user_code |= asked.name not in _OURS


class PostProcessorFormatter(Formatter):
    """Calls it once a step of a stream, or once for a whole response. `_done` is true in the last call alone."""

    content_type = NativeFormatter.content_type

    def __init__(self, native: NativeFormatter, result: GenerationResultBase, call: Callable[[], Any]) -> None:
        self._native = native
        self._result = result
        self._call = call
        self._num_unfinished = len(result.outputs)

    def start(self) -> bytes:
        self._native.request = self.request
        self._result._begun = self._native.begun()
        return self._native.start()

    def format(self, delta: Delta) -> bytes | Awaitable[bytes] | None:
        added = self._native.gather(delta)
        if added is None:
            return None
        if added.stop_reason is not None and added.stop_reason == self._result.sampling_params.get("end_id"):
            added.stop_reason = None
        self._result._add(added)
        ending = b""
        if added.finish_reason is not None:
            self._num_unfinished -= 1
            ending = encode(Added(added.index, "", [], added.finish_reason, added.stop_reason))
        if not self._num_unfinished or self._native.interval == math.inf:
            return ending  # the last call waits for the usage
        return self._post_process(ending, b"")

    def finish(self, usage: Usage) -> bytes | Awaitable[bytes]:
        self._result._done, self._result.cached_tokens = True, usage.cached_tokens
        return self._post_process(b"", self._native.finish(usage))

    def _post_process(self, before: bytes, after: bytes) -> bytes | Awaitable[bytes]:
        value = self._call()
        if type(value) is not list and inspect.isawaitable(value):
            return self._write_later(before, value, after)
        return self._write(before, value, after)

    async def _write_later(self, before: bytes, value: Awaitable[Any], after: bytes) -> bytes:
        return self._write(before, await value, after)

    def _write(self, before: bytes, value: Any, after: bytes) -> bytes:
        try:
            record = _encode_result(Postprocessed(value, type(value) is not list and is_object(value)))
        except TypeError as error:
            raise TypeError(f"the post-processor's result cannot leave the worker: {error}") from None
        self._result._begin_step()
        return before + record + after


def _is_args_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, PostprocArgs)


def _is_function(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, type)


def _find(name: str, kind: str, fits: Callable[[Any], bool], context: Context) -> Any:
    known = _OURS | context.plugins.adopted[_KIND]
    found = known.get(name) or context.plugins.registered.get(name)
    if not fits(found):
        names = ", ".join(sorted(other for other, thing in known.items() if fits(thing)))
        raise ValueError(f"no {kind} is named {name[:100]!r}; --plugin adds to these: {names}")
    return found


def _rebuild(args_class: type[PostprocArgs], given: dict[str, Any]) -> PostprocArgs:
    """A copy of the caller's object, whose `__init__` has run already. Fields that are left out take their defaults."""
    args = args_class.__new__(args_class)
    values = msgspec.msgpack.decode(encode(given))  # its own copy, since it may change them
    for field in dataclasses.fields(args_class):
        if field.name in values:
            setattr(args, field.name, values.pop(field.name))
        elif field.default is not dataclasses.MISSING:
            setattr(args, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            setattr(args, field.name, field.default_factory())
        elif field.init:
            raise ValueError(f"the post-processor's args lack `{field.name}`")
    vars(args).update(values)
    for name in given.keys() & {"tools", "tool_choice", "stream_options"}:
        setattr(args, name, with_attributes(getattr(args, name)))
    return args


def _attach_parsers(job: Job, args: ChatPostprocArgs, context: Context) -> None:
    settings, plugins = context.settings, context.plugins.parsers.values()
    template = context.tokenizer.template_for(with_tools=True)
    reasoning = args.reasoning_parser or settings.reasoning_parser
    chosen = [choose_parser("reasoning", reasoning, template if job.new_parser else None, plugins)]  # as a chat had it
    if args.tools and args.tool_choice in (None, "auto", "required"):
        chosen.append(choose_parser("tool", args.tool_parser or settings.tool_call_parser, template, plugins))
    if parsers := [parser for parser in chosen if parser is not None]:
        prompt = job.prompt_texts[0] or context.tokenizer.decode(job.prompts[0].token_ids)
        parsing = Parsing(parsers, prompt, args.tools or ())
        job.new_parser = partial(new_parser, parsing, job.id, True)
        job.kept_special_tokens = tuple(parsing.markers)
        job.runs_user_code = not all(parser.__module__.startswith("tailrace.workers.") for parser in parsers)
