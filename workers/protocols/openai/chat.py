"""/v1/chat/completions."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from tailrace.ipc.generation import Grammar, Prompt, Thinking
from tailrace.plugins.formatter import Delta
from tailrace.plugins.parser import Parser
from tailrace.workers.chat.conversation import Conversation, text_of
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.limits import check_choices
from tailrace.workers.parsers.chain import ParserChain, Parsing
from tailrace.workers.parsers.dialects import choose_parser
from tailrace.workers.parsers.think import prompt_opens
from tailrace.workers.parsers.tools import ForcedCallParser
from tailrace.workers.protocols.openai.chat_formatter import ChatFormatter
from tailrace.workers.protocols.openai.fields import SharedFields, as_token_ids, refuse_unsupported
from tailrace.workers.protocols.openai.structured_outputs import call_grammar

Json = dict[str, Any]


class _Name(Struct):
    name: str


class _NamedTool(Struct):
    function: _Name
    type: Literal["function"] = "function"


class ChatRequest(SharedFields, kw_only=True):
    """The fields that decide the prompt are those of `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_max_tokens: int | None = None
    thinking_token_budget: int | None = None  # vLLM's name for it
    include_reasoning: bool | None = None

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.reasoning_max_tokens is None:
            self.reasoning_max_tokens = self.thinking_token_budget
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")


def chat(call: Call, context: Context) -> Job:
    refuse_unsupported(call)
    asked, conversation = call.read(ChatRequest), call.read(Conversation)
    if not conversation.messages and not asked.prompt_token_ids:
        raise ValueError("messages is missing or empty")
    last = conversation.messages[-1] if conversation.messages else None
    check_choices(1, asked.num_choices, asked.best_of)
    tools: list[Json] = call.body.get("tools") or []
    prompt, text = _read_prompt(asked, conversation, call, context)

    reasoning_parser, tool_parser = configured_parsers(context)
    grammar = asked.grammar()
    if forced := _forced_grammar(asked, tools):
        grammar, tool_parser = forced, ForcedCallParser  # a response_format governs text, and there will be none
    elif not tools or asked.tool_choice == "none":
        tool_parser = None
    elif tool_parser is None and not (last and last.role == "tool"):  # a tool's result just wants an answer
        raise ValueError(
            "this model has no tool-call parser: start the server with --tool-call-parser, "
            'or set tool_choice to "none", "required" or a function'
        )
    parsers = [parser for parser in (reasoning_parser, tool_parser) if parser is not None]
    parsing = Parsing(parsers, text, tools, max_calls=1 if asked.parallel_tool_calls is False else None)

    logprobs = (asked.top_logprobs or 0) if asked.logprobs else None
    echo = [text_of(last)] if asked.echo and last and last.role == "assistant" else None
    return Job(
        id=f"chatcmpl-{call.key}",
        prompts=[prompt],
        prompt_texts=[text],
        sampling=asked.sampling(
            context,
            max_tokens=asked.max_tokens,
            logprobs=logprobs,
            prompt_logprobs=asked.prompt_logprobs,
            grammar=grammar,
            thinking=_thinking(reasoning_parser, text, grammar, asked.reasoning_max_tokens),
        ),
        kept_special_tokens=tuple(parsing.markers),
        new_parser=partial(new_parser, parsing, call.key, asked.include_reasoning is not False) if parsers else None,
        runs_user_code=not all(parser.__module__.startswith("tailrace.workers.") for parser in parsers),
        **asked.job_fields(context, ChatFormatter(asked.options(logprobs=logprobs, echo=echo))),
    )


def configured_parsers(context: Context) -> tuple[type[Parser] | None, type[Parser] | None]:
    """The reasoning and the tool parser."""
    settings, plugins = context.settings, context.plugins.parsers.values()
    template = context.tokenizer.template_for(with_tools=True)
    tool_parser = choose_parser("tool", settings.tool_call_parser, template, plugins)
    if tool_parser is None and settings.enable_auto_tool_choice:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser: the chat template suggests no parser")
    return choose_parser("reasoning", settings.reasoning_parser, template, plugins), tool_parser


def _read_prompt(asked: ChatRequest, conversation: Conversation, call: Call, context: Context) -> tuple[Prompt, str]:
    if asked.prompt_token_ids:
        token_ids = as_token_ids("prompt_token_ids", asked.prompt_token_ids)
        return Prompt(asked.truncated(token_ids, context)), context.tokenizer.decode(token_ids)
    text = conversation.render(call, context)
    add_special_tokens = bool(asked.add_special_tokens)  # a template writes its own BOS
    if prompt := conversation.with_images(text, context, add_special_tokens):
        if asked.truncate_prompt_tokens is not None:
            raise ValueError("truncate_prompt_tokens cannot be used with images")
        return prompt, text
    return Prompt(asked.truncated(context.encode_prompt(text, add_special_tokens), context)), text


def _forced_grammar(asked: ChatRequest, tools: list[Json]) -> Grammar | None:
    if asked.tool_choice == "required":
        if not tools:
            raise ValueError('tool_choice is "required", but there are no tools')
        return call_grammar(tools, as_list=asked.parallel_tool_calls is not False)
    if not isinstance(asked.tool_choice, _NamedTool):
        return None
    name = asked.tool_choice.function.name
    named = [tool for tool in tools if tool["function"]["name"] == name]
    if not named:
        raise ValueError(f"tool_choice names {name[:100]!r}, which is not among the tools")
    return call_grammar(named[:1], as_list=False)


def _thinking(
    parser: type[Parser] | None, prompt: str, grammar: Grammar | None, max_tokens: int | None
) -> Thinking | None:
    """What the ranks must know of the reasoning, where they have to act on it."""
    if parser is None or len(parser.markers) < 2:
        if max_tokens is not None:
            raise ValueError("reasoning_max_tokens needs a --reasoning-parser with an opening and a closing tag")
        return None
    opening, closing = parser.markers[:2]
    if (grammar is None and max_tokens is None) or prompt.rstrip().endswith(closing):
        return None
    return Thinking(opening, closing, prompt_opens(prompt, opening), max_tokens)


def new_parser(parsing: Parsing, request_key: str, shows_reasoning: bool, index: int) -> Callable[[Delta], None]:
    feed = ParserChain(parsing, f"{request_key}/{index}").feed

    def parse(delta: Delta) -> None:
        delta.text, reasoning, delta.tool_calls = feed(delta.text, delta.finish_reason is not None)
        if shows_reasoning:
            delta.reasoning = reasoning

    return parse
