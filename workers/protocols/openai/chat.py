"""/v1/chat/completions."""

from typing import Any, Literal

from msgspec import Struct

from tailrace.workers.chat.builder import ChatOptions, NamedTool, build_job
from tailrace.workers.chat.conversation import Conversation
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.limits import check_choices
from tailrace.workers.protocols.openai.chat_formatter import ChatFormatter, FunctionCallFormatter
from tailrace.workers.protocols.openai.fields import SharedFields, as_token_ids, refuse_unsupported, thinking_budget


class _Name(Struct):
    name: str


class _FunctionChoice(Struct):
    function: _Name
    type: Literal["function"] = "function"


class _AllowedTools(Struct):
    tools: list[_FunctionChoice]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(Struct):
    function: _Name | None = None
    allowed_tools: _AllowedTools | None = None
    type: Literal["function", "allowed_tools"] = "function"

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"a tool_choice of the type {self.type} needs the field `{self.type}`")


class ChatRequest(SharedFields, kw_only=True):
    """The fields that decide the prompt are those of `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool | int | None = None  # a count from clients that share their options with completions
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required", "any"] | _ToolChoice | None = None  # "any" is Mistral's
    function_call: Literal["none", "auto"] | _Name | None = None  # the `tool_choice` of `functions`
    parallel_tool_calls: bool | None = None
    reasoning_max_tokens: int | None = None
    thinking_token_budget: int | None = None  # vLLM's name for it
    include_reasoning: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.logprobs, bool | None):
            self.logprobs, self.top_logprobs = bool(self.logprobs), self.top_logprobs or self.logprobs
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.reasoning_max_tokens is None:
            self.reasoning_max_tokens = self.thinking_token_budget
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")

    def choice_of_tool(self) -> Literal["none", "auto", "required"] | NamedTool:
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, _ToolChoice):
            choice = choice.allowed_tools.mode if choice.allowed_tools else choice.function or "auto"
        if isinstance(choice, _Name):
            return NamedTool(choice.name)
        return "required" if choice == "any" else choice

    def allowed(self, tools: list[Any]) -> list[Any]:
        """The model is shown no others."""
        if not isinstance(self.tool_choice, _ToolChoice) or self.tool_choice.allowed_tools is None:
            return tools
        names = {each.function.name for each in self.tool_choice.allowed_tools.tools}
        if unknown := names - {tool["function"]["name"] for tool in tools}:
            raise ValueError(f"tool_choice allows {min(unknown)[:100]!r}, which is not among the tools")
        return [tool for tool in tools if tool["function"]["name"] in names]


def chat(call: Call, context: Context) -> Job:
    refuse_unsupported(call)
    asked, conversation = call.read(ChatRequest), call.read(Conversation)
    if not conversation.messages and not asked.prompt_token_ids:
        raise ValueError("messages is missing or empty")
    conversation.tools = asked.allowed(conversation.tools or []) or None
    check_choices(1, asked.num_choices, asked.best_of)
    logprobs = (asked.top_logprobs or 0) if asked.logprobs else None
    echo = [last.text for last in conversation.messages[-1:] if asked.echo and last.role == "assistant"] or None
    budget = asked.reasoning_max_tokens
    formatter = FunctionCallFormatter if conversation.functions else ChatFormatter
    options = ChatOptions(
        id=f"chatcmpl-{call.key}",
        sampling=asked.sampling(
            context,
            max_tokens=asked.max_tokens,
            logprobs=logprobs,
            prompt_logprobs=asked.prompt_logprobs,
            grammar=asked.one_grammar(),
        ),
        tool_choice=asked.choice_of_tool(),
        parallel_tool_calls=asked.parallel_tool_calls is not False and not conversation.functions,
        reasoning_max_tokens=thinking_budget(conversation, context) if budget is None else budget,
        include_reasoning=asked.include_reasoning is not False,
        prompt_token_ids=as_token_ids("prompt_token_ids", asked.prompt_token_ids or []),
        add_special_tokens=bool(asked.add_special_tokens),
        max_prompt_tokens=asked.max_prompt_tokens(context),
        **asked.job_fields(context, formatter(asked.options(context, logprobs=logprobs, echo=echo))),
    )
    return build_job(conversation, options, call, context)
