"""`build_job`, which every protocol with conversations calls: the prompt, the tools, the reasoning and the parsers."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from msgspec import structs

from tailrace.ipc.generation import Prompt, Thinking
from tailrace.ipc.token_ids import pack
from tailrace.workers.chat.conversation import Conversation, Json
from tailrace.workers.chat.template import encode_conversation
from tailrace.workers.job import Call, Context, Job, JobOptions
from tailrace.workers.parsers.chain import ParserChain, Parsing
from tailrace.workers.parsers.dialect import BARE_JSON, Dialect
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.reader import prompt_opens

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

    tools, grammar = conversation.tools or [], options.sampling.grammar
    reasoning, calling = configured_dialects(context)
    if forced_tools := _forced_tools(options, tools):
        calling = calling or BARE_JSON
        # This replaces any response_format, which governs text: there will be none.
        grammar = calling.forced_grammar(
            forced_tools, options.tool_choice == "required" and options.parallel_tool_calls
        )
        calling = replace(calling, reader=calling.forced_reader)
    elif not tools or options.tool_choice == "none":
        calling = None
    elif calling is None and not _ends_with_tool_result(conversation):
        raise ValueError(
            "this model has no tool-call parser: start the server with --tool-call-parser, "
            'or set tool_choice to "none", "required" or a function'
        )
    thinking = _thinking(reasoning, text, grammar is not None, options.reasoning_max_tokens)
    job.sampling = structs.replace(options.sampling, grammar=grammar, thinking=thinking)
    max_calls = None if options.parallel_tool_calls else 1
    attach_parsers(job, reasoning, calling, text, tools, call.key, context, max_calls, options.include_reasoning)
    return job


def configured_dialects(context: Context) -> tuple[Dialect | None, Dialect | None]:
    """The model's dialect for reasoning, and that for tool calls."""
    settings, user_parsers = context.settings, context.plugins.parsers.values()
    template = context.tokenizer.template_for(with_tools=True)
    calling = choose_dialect("tool", settings.tool_call_parser, template, user_parsers)
    if calling is None and settings.enable_auto_tool_choice:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser: the chat template suggests no parser")
    return choose_dialect("reasoning", settings.reasoning_parser, template, user_parsers), calling


def attach_parsers(
    job: Job,
    reasoning: Dialect | None,
    calling: Dialect | None,
    prompt: str,
    tools: list[Json],
    key: str,
    context: Context,
    max_calls: int | None = None,
    include_reasoning: bool = True,
) -> None:
    """Has the dialects' readers parse the job's output; one that serves both runs once. Call ids come from `key`."""
    readers = list(dict.fromkeys(dialect.reader for dialect in (reasoning, calling) if dialect is not None))
    if not readers:
        return
    if calling is None and readers[0].kind == "tool":
        max_calls = 0  # it is there for the reasoning alone, and the client expects no calls
    parsing = Parsing(readers, prompt, tools, max_calls, include_reasoning, (calling or BARE_JSON).new_call_id)
    job.new_parser = lambda index: ParserChain(parsing, f"{key}/{index}").parse
    job.kept_special_tokens = tuple(marker for reader in readers for marker in reader.markers)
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


def _ends_with_tool_result(conversation: Conversation) -> bool:
    """The model is then expected to answer in words, which needs no tool-call parser."""
    return bool(conversation.messages) and conversation.messages[-1].role == "tool"


def _thinking(dialect: Dialect | None, prompt: str, has_grammar: bool, max_tokens: int | None) -> Thinking | None:
    """What the ranks must know of the reasoning, if they have to hold a grammar back during it or cut it short."""
    if dialect is None or dialect.reasoning_tags is None:
        if max_tokens is not None:
            raise ValueError("reasoning_max_tokens needs a --reasoning-parser with an opening and a closing tag")
        return None
    opening, closing = dialect.reasoning_tags
    if (not has_grammar and max_tokens is None) or prompt.rstrip().endswith(closing):
        return None
    return Thinking(opening, closing, prompt_opens(prompt, opening), max_tokens)
