"""/v1/responses, and /v1/responses/input_tokens."""

from typing import Literal

import msgspec
from msgspec import Struct

from tailrace.ipc.generation import Grammar, Sampling
from tailrace.workers.chat.builder import ChatOptions, NamedTool, build_job
from tailrace.workers.chat.conversation import Conversation, Json, ThinkingSwitch
from tailrace.workers.chat.turns import fit_effort, fit_to_template
from tailrace.workers.job import Call, Context, Job, Reply
from tailrace.workers.protocols.openai.fields import SamplingFields, model_name, refuse_chat_fields, thinking_budget
from tailrace.workers.protocols.openai.responses.formatter import ResponsesFormatter
from tailrace.workers.protocols.openai.responses.history import STORES_NOTHING, Item, as_messages
from tailrace.workers.protocols.openai.responses.tools import Tool, Toolbox, joined_name
from tailrace.workers.protocols.openai.structured_outputs import ANY_OBJECT, schema_grammar
from tailrace.workers.protocols.openai.tokenize import count_prompt_tokens

_NEED_STATE = ("previous_response_id", "conversation", "background", "prompt")
_LOGPROBS = "message.output_text.logprobs"


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_ToolChoice]" = []

    @property
    def joined_name(self) -> str:
        return joined_name(self.namespace, self.name)


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class ResponsesRequest(SamplingFields, kw_only=True):
    """The body of both routes."""

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: ThinkingSwitch | None = None
    include: list[str] | None = None
    chat_template_kwargs: Json | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def toolbox(self) -> Toolbox:
        return Toolbox([*(self.tools or ()), *(tool for item in self.items for tool in item.tools)])

    def conversation(self, toolbox: Toolbox, context: Context) -> Conversation:
        items, functions, choice = self.items, toolbox.functions, self.tool_choice
        messages = as_messages(self.instructions, items)
        if not messages:
            raise ValueError("input is empty")
        if isinstance(choice, _ToolChoice) and choice.type == "allowed_tools":
            allowed = {tool.joined_name for tool in choice.tools}
            if unknown := allowed - toolbox.callees.keys():
                raise ValueError(f"allowed_tools names {min(unknown)[:100]!r}, which is not among the tools")
            functions = [tool for tool in functions if tool["function"]["name"] in allowed]
        verbosity = {"verbosity": self.text.verbosity} if self.text and self.text.verbosity else {}
        conversation = Conversation(
            messages=fit_to_template(messages, context),
            tools=functions,
            continue_final_message=bool(items) and items[-1].is_unfinished_answer,
            chat_template_kwargs=verbosity | (self.chat_template_kwargs or {}),
            reasoning=self.reasoning,
        )
        return fit_effort(conversation, context)

    def choice_of_tool(self) -> Literal["none", "auto", "required"] | NamedTool:
        choice = self.tool_choice or "auto"
        if not isinstance(choice, _ToolChoice):
            return choice
        return choice.mode if choice.type == "allowed_tools" else NamedTool(choice.joined_name)

    def format_grammar(self) -> Grammar | None:
        asked = self.text.format if self.text else None
        if asked is None or asked.type == "text":
            return None
        if asked.type == "json_object":
            return ANY_OBJECT
        if asked.schema is None:
            raise ValueError("a text.format of type json_schema needs a schema beside its type")
        return schema_grammar(asked.schema, bool(asked.strict))


def responses(call: Call, context: Context) -> Job:
    asked = _read(call)
    toolbox = asked.toolbox()
    conversation = asked.conversation(toolbox, context)
    limit = asked.max_tokens if asked.max_output_tokens is None else asked.max_output_tokens
    if limit is not None and limit < -1:
        raise ValueError(f"max_output_tokens must not be {limit}")
    sampling = asked.sampling(context, max_tokens=limit, grammar=asked.one_grammar(asked.format_grammar()))
    formatter = ResponsesFormatter(_echoed(asked, call.body, sampling), toolbox.callees)
    options = ChatOptions(
        id=f"resp_{call.key}",
        sampling=sampling,
        tool_choice=asked.choice_of_tool(),
        parallel_tool_calls=asked.parallel_tool_calls is not False,
        reasoning_max_tokens=thinking_budget(conversation, context),
        **asked.job_fields(context, formatter),
    )
    return build_job(conversation, options, call, context)


def input_tokens(call: Call, context: Context) -> Reply:
    asked = _read(call)
    model_name(asked.model, context)
    count = count_prompt_tokens(asked.conversation(asked.toolbox(), context), asked.cache_salt, call, context)
    return Reply(msgspec.json.encode({"object": "response.input_tokens", "input_tokens": count}))


def _read(call: Call) -> ResponsesRequest:
    for name in _NEED_STATE:
        if call.body.get(name):
            raise ValueError(f"{name} is not supported: {STORES_NOTHING}")
    refuse_chat_fields(call)
    asked = call.read(ResponsesRequest)
    if _LOGPROBS in (asked.include or ()):
        raise ValueError(f"include: {_LOGPROBS} is not supported; /v1/chat/completions gives logprobs")
    return asked


def _echoed(asked: ResponsesRequest, body: Json, sampling: Sampling) -> Json:
    """The settings that a response repeats, as they took effect."""
    tools = zip(body.get("tools") or (), asked.tools or (), strict=True)
    return {
        **{name: body.get(name) for name in ("instructions", "reasoning")},
        "metadata": body.get("metadata") or {},
        "text": {"format": {"type": "text"}} | (body.get("text") or {}),
        "tools": [given for given, tool in tools if not tool.is_left_out],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
        "max_output_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "truncation": "disabled",
        "previous_response_id": None,
        "store": False,
    }
