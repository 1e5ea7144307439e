"""Where a post-processor runs: in the workers, if they can have it by name and its arguments as data; else here."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from tailrace.ipc.deltas import PostProcessor
from tailrace.plugins import trtllm
from tailrace.plugins.trtllm import ChatPostprocArgs, PostprocArgs, PostprocParams, as_plain
from tailrace.plugins.trtllm_openai import BUILT_IN
from tailrace.plugins.trtllm_results import GenerationResultBase

Json = dict[str, Any]
Local = Callable[[GenerationResultBase], Any]
StartLocal = Callable[[], Local]  # each call gives one with the arguments as they were at first

_REQUEST_PARTS = ("tools", "tool_choice", "stream_options")  # often pydantic objects, and only ever read
_FOR_PARSERS = ("role", "model", "tools", "tool_choice", "reasoning_parser", "tool_parser")


class UnreachableError(ValueError):
    """Says why the workers cannot have something."""


def place(
    params: PostprocParams, register: Callable[[Any], str], find_tokenizer: Callable[[], Any]
) -> tuple[PostProcessor, StartLocal | None]:
    """The request's field, and the function to call here at each step if the workers cannot."""
    function, args = params.post_processor, params.postproc_args or PostprocArgs()
    if not isinstance(args, PostprocArgs):
        raise TypeError(f"postproc_args must be a tailrace.PostprocArgs, not {type(args).__name__}")
    if isinstance(function, str):
        return PostProcessor(name=function, args_class=type(args).__name__, args=_plain_fields(args)), None
    if not callable(function):
        raise TypeError(f"post_processor must be a function or a name, not {type(function).__name__}")
    label = getattr(function, "__name__", type(function).__name__)
    try:
        fields = _plain_fields(args)
        name = label if BUILT_IN.get(label) is function else register(function)
        args_class = type(args).__name__ if type(args) in trtllm.BUILT_IN_ARGS else register(type(args))
    except UnreachableError as reason:
        if inspect.iscoroutinefunction(function):
            raise ValueError(f"{label} is async, so it must run in the workers, but {reason}") from None
        warnings.warn(f"the post-processor {label} runs in this process, not in the workers: {reason}", stacklevel=4)
        return _parsing_only(args), partial(_run_here, function, _own_copy(args), find_tokenizer)
    return PostProcessor(name=name, args_class=args_class, args=fields), None


def _plain_fields(args: PostprocArgs) -> Json:
    """What would arrive as something else, as a tuple or a set would, can be left out only if it is the default."""
    factories = {field.name: field.default_factory for field in dataclasses.fields(args)}
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    fields = {}
    for name, value in _attributes(args).items():
        if name in _REQUEST_PARTS:
            fields[name] = as_plain(value)
        elif name != "tokenizer" and _is_plain(value):
            fields[name] = value
        elif name != "tokenizer":
            factory = factories.get(name)
            default = factory() if callable(factory) else defaults.get(name)
            if type(default) is not type(value) or (default == value) is not True:
                raise UnreachableError(f"its argument {name} holds a {type(value).__name__}, which is not plain data")
    return fields


def _attributes(args: PostprocArgs) -> Json:
    """Those in slots too."""
    names = [field.name for field in dataclasses.fields(args) if hasattr(args, field.name)]
    return {name: getattr(args, name) for name in names} | vars(args)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value)) and all(map(_is_plain, value.values()))
    if type(value) is list:
        return all(map(_is_plain, value))
    return -(2**63) <= value < 2**64 if type(value) is int else type(value) in (type(None), bool, float, str, bytes)


def _parsing_only(args: PostprocArgs) -> PostProcessor:
    if not isinstance(args, ChatPostprocArgs):
        return PostProcessor()
    fields = {name: as_plain(getattr(args, name)) for name in _FOR_PARSERS}
    return PostProcessor(args_class=ChatPostprocArgs.__name__, args=fields)


def _own_copy(given: PostprocArgs) -> PostprocArgs:
    args = copy.copy(given)
    for name, value in _attributes(given).items():
        if isinstance(value, list | dict | set | bytearray):  # state; anything else may be a handle to share
            setattr(args, name, copy.deepcopy(value) if _is_plain(value) else copy.copy(value))
    return args


def _run_here(function: Callable[[Any, Any], Any], given: PostprocArgs, find_tokenizer: Callable[[], Any]) -> Local:
    args = _own_copy(given)
    if given.tokenizer is None or isinstance(given.tokenizer, str):
        args.tokenizer = trtllm.LazyTokenizer(find_tokenizer)

    def run(result: GenerationResultBase) -> Any:
        args.num_prompt_tokens = len(result._begun.prompt_token_ids)
        return function(result, args)

    return run
