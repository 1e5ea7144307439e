"""`build_job`, which every protocol with conversations calls: the prompt, the tools, the reasoning and the parsers."""

import logging
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Literal

from tailrace.ipc.generation import Prompt
from tailrace.ipc.token_ids import pack
from tailrace.workers.chat.conversation import Conversation, Json
from tailrace.workers.chat.template import encode_conversation
from tailrace.workers.job import Call, Context, Job, JobOptions
from tailrace.workers.parsers.chain import ParserChain, Parsing
from tailrace.workers.parsers.constraints import AllowedCalls, constrain
from tailrace.workers.parsers.dialect import Dialect, new_readers
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.dialects.detection import detect, shows_tools
from tailrace.workers.parsers.dialects.table import BARE_CALL, BARE_CALLS

log = logging.getLogger(__name__)
_JOB_OPTIONS = [field.name for field in fields(JobOptions)]


@dataclass(frozen=True)
class NamedTool:
    """A `tool_choice` that demands one call, to this tool."""

    name: str


@dataclass(kw_only=True)
class ChatOptions(JobOptions):
    """What a request asks for, apart from its conversation."""

    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_max_tokens: int | None = None
    include_reasoning: bool = True
    prompt_token_ids: list[int] | None = None  # used in place of the rendered conversation
    add_special_tokens: bool = False  # a template writes its own BOS
    max_prompt_tokens: int | None = None  # a longer prompt loses its start


def build_job(conversation: Conversation, options: ChatOptions, call: Call, context: Context) -> Job:
    """Of `call` it reads the key and the time, and never the body."""
    prompt, text = _build_prompt(conversation, options, call.created, context)
    job = Job(prompts=[prompt], prompt_texts=[text], **{name: getattr(options, name) for name in _JOB_OPTIONS})

    tools, sampling = conversation.tools or [], options.sampling
    reasoning, calling = configured_dialects(context)
    forced_tools = _forced_tools(options, tools)
    if not tools or options.tool_choice == "none":
        calling = None
    elif calling is None and not forced_tools and not _ends_with_tool_result(conversation):
        raise ValueError(
            "this model has no tool-call parser: start the server with --tool-call-parser, "
            'or set tool_choice to "none", "required" or a function'
        )
    elif calling is not None and not forced_tools and not options.prompt_token_ids:
        _warn_of_unseen_tools(context.tokenizer.template_for(with_tools=True) or "")
    calls = None
    # A client's structural tag says for itself where calls may stand.
    if forced_tools or (calling and sampling.grammar and sampling.grammar.kind != "structural_tag"):
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, NamedTool)
        if calling is None or not calling.calls:
            calling = BARE_CALLS if several else BARE_CALL
        syntax = detect(context.tokenizer.template_for(with_tools=True) or "").syntax_of(calling)
        calls = AllowedCalls(syntax, forced_tools or tools, several, is_forced=bool(forced_tools))
    prefill = conversation.messages[-1].text if conversation.continue_final_message and conversation.messages else ""
    job.sampling = constrain(sampling, reasoning, text, prefill, calls, options.reasoning_max_tokens)
    parsing = Parsing(
        prompt=text,
        tools=tools,
        max_calls=None if options.parallel_tool_calls else 1,
        include_reasoning=options.include_reasoning,
        num_earlier_calls=sum(len(message.tool_calls or ()) for message in conversation.messages),
    )
    attach_parsers(job, reasoning, calling, parsing, call.key, context, prefill)
    return job


def configured_dialects(context: Context) -> tuple[Dialect | None, Dialect | None]:
    """The model's dialect for reasoning, and that for tool calls."""
    settings, user_parsers = context.settings, context.plugins.parsers.values()
    template = context.tokenizer.template_for(with_tools=True)
    calling = choose_dialect("tool", settings.tool_call_parser, template, user_parsers)
    if calling is None and settings.enable_auto_tool_choice:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser: the chat template suggests no parser")
    reasoning = choose_dialect("reasoning", settings.reasoning_parser, template, user_parsers)
    if reasoning is None and settings.reasoning_parser is None and calling is not None and calling.reads("reasoning"):
        reasoning = calling
    return reasoning, calling


def attach_parsers(
    job: Job,
    reasoning: Dialect | None,
    calling: Dialect | None,
    parsing: Parsing,
    key: str,
    context: Context,
    prefill: str = "",
) -> None:
    """Has the dialects' readers parse the job's output. Call ids come from `key`."""
    is_thinking = bool(reasoning and reasoning.thought and reasoning.thought.is_open(parsing.prompt, prefill))
    if not (readers := new_readers(reasoning, calling, is_thinking)):
        return
    if calling is None:  # a reader that finds calls too is there for the reasoning alone
        parsing = replace(parsing, parsers=readers, max_calls=0)
    else:
        parsing = replace(parsing, parsers=readers, new_call_id=calling.new_call_id)
    job.new_parser = lambda index: ParserChain(parsing, f"{key}/{index}").parse
    used = [(kind, dialect) for kind, dialect in (("reasoning", reasoning), ("tool", calling)) if dialect is not None]
    job.kept_special_tokens = tuple(marker for kind, dialect in used for marker in dialect.markers(kind))
    job.runs_user_code |= any(map(context.plugins.is_user_code, readers))


def _build_prompt(
    conversation: Conversation, options: ChatOptions, created: int, context: Context
) -> tuple[Prompt, str]:
    if token_ids := options.prompt_token_ids:
        prompt, text = Prompt(pack(token_ids)), context.tokenizer.decode(token_ids)
    else:
        prompt, text = encode_conversation(
            conversation, created, context, options.add_special_tokens, options.cache_salt
        )
    if options.max_prompt_tokens is None:
        return prompt, text
    if prompt.images:
        raise ValueError("truncate_prompt_tokens cannot be used with images")
    return Prompt(prompt.token_ids[-options.max_prompt_tokens :]), text


def _forced_tools(options: ChatOptions, tools: list[Json]) -> list[Json]:
    """Those among which the model must call one; none if it is free to answer with text."""
    choice = options.tool_choice
    if isinstance(choice, NamedTool):
        named = [tool for tool in tools if tool["function"]["name"] == choice.name]
        if not named:
            raise ValueError(f"tool_choice names {choice.name[:100]!r}, which is not among the tools")
        return named[:1]
    if choice == "required" and not tools:
        raise ValueError('tool_choice is "required", but there are no tools')
    return tools if choice == "required" else []


@cache
def _warn_of_unseen_tools(template: str) -> None:
    """This is no error, since a client may describe the tools in its system prompt."""
    if not shows_tools(template):
        log.warning("the chat template leaves requests' tools out of the prompt: give another with --chat-template")


def _ends_with_tool_result(conversation: Conversation) -> bool:
    """The model is then expected to answer in words, which needs no tool-call parser."""
    return bool(conversation.messages) and conversation.messages[-1].role == "tool"
