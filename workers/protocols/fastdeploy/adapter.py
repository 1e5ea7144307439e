"""A FastDeploy data processor, and its request side: what it leaves in the dicts becomes an OpenAI request again."""

import asyncio
import inspect
import logging
import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import msgspec

from tailrace.plugins.fastdeploy import DataProcessor
from tailrace.workers.chat.conversation import Conversation
from tailrace.workers.chat.template import render, render_masked
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.limits import check_choices
from tailrace.workers.plugins import Plugins
from tailrace.workers.protocols.calling import accepts, first_argument_caller, keyword_filter, resolved
from tailrace.workers.protocols.fastdeploy.formatter import ProcessedFormatter
from tailrace.workers.protocols.openai.chat import ChatRequest
from tailrace.workers.protocols.openai.completions import CompletionRequest

log = logging.getLogger(__name__)
Json = dict[str, Any]

KIND = "fastdeploy"
_ENTRY_POINT_GROUP = "fastdeploy.input_processor_plugins"
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MAX_BYTES_ON_LOOP = 2**16  # more is tokenized on a thread, so that running streams go on
# Only a processor may set these. They are dropped from a client's body, since no schema checks their values.
_OF_PROCESSORS = ("eos_token_ids", "stop_seqs_len")
_METHODS = ("process_request_dict", "process_response_dict")


def installed() -> dict[str, Callable[[], Any]]:
    """As in FastDeploy, an entry point counts only if FD_PLUGINS names it."""
    wanted = os.environ.get("FD_PLUGINS", "").replace(" ", "").split(",")
    points = entry_points(group=_ENTRY_POINT_GROUP)
    return {point.value: partial(_load, point) for point in points if point.name in wanted}


def _load(point: EntryPoint) -> Any:
    loaded = point.load()
    return loaded if inspect.isclass(loaded) else loaded()


def adopt(thing: Any, plugins: Plugins) -> bool:
    if not inspect.isclass(thing) or inspect.isabstract(thing) or not any(hasattr(thing, m) for m in _METHODS):
        return False
    adapter = plugins.adopted[KIND].get("adapter")
    if adapter is None:
        adapter = plugins.adopted[KIND]["adapter"] = Adapter(thing)
        plugins.preparations.append(adapter.build)
        plugins.processors.append(adapter.process)
    elif issubclass(thing, adapter.kind):
        adapter.kind = thing
    elif not issubclass(adapter.kind, thing):
        raise ValueError(f"there can be only one data processor, not both {adapter.kind.__name__} and {thing.__name__}")
    return True


class Adapter:
    """Builds the processor and runs it on each request. It is also the `Host` of one that has our base class."""

    def __init__(self, kind: type[Any]) -> None:
        self.kind = kind

    def build(self, context: Context) -> None:
        self._context = context
        self.eos_token_ids = context.model.eos_token_ids
        self.sampling_defaults: Json = context.model.sampling_defaults
        self.template_defaults: Json = context.settings.default_chat_template_kwargs
        folder = context.model.tokenizer_folder
        options = keyword_filter(self.kind)(model_name_or_path=folder, reasoning_parser_obj=None, tool_parser_obj=None)
        try:
            if issubclass(self.kind, DataProcessor):
                self.tokenizer = context.tokenizer.huggingface
                self._processor: Any = object.__new__(self.kind)
                self._processor._host = self  # ahead of a subclass's `__init__`, which may use the tokenizer
                self.kind.__init__(self._processor, **options)
            else:
                self._processor = self.kind(**options)
        except Exception as error:
            log.exception("the data processor could not be built")
            raise ValueError(f"{self.kind.__name__} could not be built: {type(error).__name__}: {error}") from error

    def render(self, request: Json) -> str:
        return render(msgspec.convert(request, Conversation), int(request.get("arrival_time", 0)), self._context)

    def ids_keeping_text(self, request: Json, text: str) -> list[int] | None:
        conversation, context = msgspec.convert(request, Conversation), self._context
        masked = render_masked(conversation, text, int(request.get("arrival_time", 0)), context)
        if masked is None:
            return None
        return context.encode_prompt(masked, False, request.get("cache_salt"), is_masked=True).tolist()

    async def process(self, call: Call, context: Context) -> None:
        if call.route not in (_CHAT, _COMPLETIONS):
            return
        requests, n = _as_requests(call, context.settings.max_request_bytes)
        unfinished = {request["request_id"] for request in requests}
        call.cleanups.append(partial(self._clear, unfinished))
        ids = [request["request_id"] for request in requests]
        if method := getattr(self._processor, "process_request_dict", None):
            process, limit = first_argument_caller(method, "request"), context.model.max_model_len
            is_positional = accepts(method, None, None)
            is_heavy = len(call.raw_body) * n > _MAX_BYTES_ON_LOOP
            for request in requests:
                run = (
                    partial(method, request, limit) if is_positional else partial(process, request, max_model_len=limit)
                )
                await resolved(asyncio.to_thread(run) if is_heavy else run())
            unlimited = {"max_tokens": None} if call.body.get("max_tokens", 0) is None else {}  # not the default, 16
            call.body = unlimited | _as_body(requests[::n], call.route, context)
        call.job_edits.append(partial(self._adapt, call.route, ids, requests, unfinished))

    def _adapt(self, route: str, ids: list[str], requests: list[Json], unfinished: set[str], job: Job) -> None:
        if job.n * len(job.prompts) != len(ids):
            raise ValueError("a data processor may not change the number of prompts or choices")
        for number, request in enumerate(requests[:: job.n]):
            if isinstance(request.get("prompt_tokens"), str):
                job.prompt_texts[number] = request["prompt_tokens"]
        if hasattr(self._processor, "process_response_dict"):
            job.formatter = ProcessedFormatter(self._processor, job, route == _CHAT, ids, requests, unfinished)
            job.new_parser, job.runs_user_code = None, True

    def _clear(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            try:
                if clear := getattr(self._processor, "clear_request_status", None):
                    clear(request_id)
            except BaseException:  # it must not take the worker's other requests with it
                log.exception("request %s: clear_request_status failed", request_id)
            if isinstance(self._processor, DataProcessor):
                self._processor._forget(request_id)


def _as_requests(call: Call, max_bytes: int) -> tuple[list[Json], int]:
    """One dict a choice, as a processor keeps its state by their ids, and the number of choices a prompt."""
    asked: ChatRequest | CompletionRequest
    if call.route == _CHAT:
        asked = call.read(ChatRequest)
        prefix, prompts = "chatcmpl", [{"max_tokens": asked.max_tokens, "prompt": None}]
        shared = {name: value for name, value in call.body.items() if name != "max_completion_tokens"}
    else:
        asked = call.read(CompletionRequest)
        prefix, prompts = "cmpl", [_prompt_fields(prompt) for prompt in asked.prompts()]
        shared = {name: value for name, value in call.body.items() if name not in ("prompt", "prompt_token_ids")}
    call.read(Conversation)  # validates the fields that `DataProcessor` will read
    shared = {name: value for name, value in shared.items() if name not in _OF_PROCESSORS}
    n = asked.num_choices
    check_choices(len(prompts), n, asked.best_of)
    if n * max(len(call.raw_body), len(prompts) * len(msgspec.json.encode(shared))) > max_bytes:
        raise ValueError(
            f"the data processor gets a copy of the request for each choice: over {max_bytes} bytes in all"
        )
    shared |= {"arrival_time": float(call.created), "stop": [asked.stop] if isinstance(asked.stop, str) else asked.stop}
    requests = [
        {name: value for name, value in deepcopy(shared | prompt).items() if value is not None}
        | {"request_id": f"{prefix}-{call.key}::n::{number * n + choice}"}
        for number, prompt in enumerate(prompts)
        for choice in range(n)
    ]
    return requests, n


def _prompt_fields(prompt: str | list[int]) -> Json:
    return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}


def _as_body(requests: list[Json], route: str, context: Context) -> Json:
    """One request a prompt. They share their sampling settings, so those are the first one's."""
    body = requests[0] | _stop_fields(requests[0], context)
    token_ids = [_plain(request.get("prompt_token_ids")) for request in requests]
    if route == _CHAT:
        if msgspec.convert(body, Conversation).has_images and token_ids[0]:
            raise ValueError("images cannot be used with a data processor that sets prompt_token_ids")
        return body | {"prompt_token_ids": token_ids[0]}
    prompts = [ids or request.get("prompt") for ids, request in zip(token_ids, requests, strict=True)]
    # The default is what each prompt leaves of the context, and the context's end stops the longer ones.
    limits = [request["max_tokens"] for request in requests if isinstance(request.get("max_tokens"), int)]
    return body | {"prompt": prompts, "prompt_token_ids": None} | ({"max_tokens": max(limits)} if limits else {})


def _stop_fields(request: Json, context: Context) -> Json:
    """FastDeploy holds stop strings as padded lists of ids. Those that spell no given string become strings."""
    given, lengths = request.get("stop") or [], _plain(request.get("stop_seqs_len")) or []
    stop, stop_ids = [given] if isinstance(given, str) else list(given), []
    spelled = [context.tokenizer.encode(text, False) for text in stop]
    for at, entry in enumerate(_plain(request.get("stop_token_ids")) or ()):
        if not isinstance(entry, list):
            stop_ids.append(entry)
            continue
        entry = entry[: lengths[at]] if at < len(lengths) else entry
        if entry in spelled:
            spelled.remove(entry)
        elif len(entry) == 1:
            stop_ids += entry
        else:
            stop.append(context.tokenizer.decode(entry))
    if not request.get("ignore_eos"):
        stop_ids += [
            eos for eos in _plain(request.get("eos_token_ids")) or () if eos not in context.model.eos_token_ids
        ]
    return {"stop": stop, "stop_token_ids": stop_ids}


def _plain(value: Any) -> Any:
    """Without numpy's arrays and integers."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
