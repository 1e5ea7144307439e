"""/v1/messages, and /v1/messages/count_tokens."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tailrace.ipc.generation import Grammar
from tailrace.workers.chat.builder import ChatOptions, NamedTool, build_job
from tailrace.workers.chat.conversation import Conversation, Json, ThinkingSwitch, function_tool
from tailrace.workers.chat.turns import fit_effort, fit_to_template
from tailrace.workers.job import Call, Context, Job, Reply
from tailrace.workers.protocols.anthropic.formatter import MessagesFormatter
from tailrace.workers.protocols.anthropic.history import Block, Turn, as_messages
from tailrace.workers.protocols.openai.fields import SamplingFields, model_name, refuse_chat_fields, thinking_budget
from tailrace.workers.protocols.openai.structured_outputs import schema_grammar
from tailrace.workers.protocols.openai.tokenize import count_prompt_tokens

_NEED_STATE = ("container", "mcp_servers")


class _Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Any = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_option(self) -> Literal["none", "auto", "required"] | NamedTool:
        if self.type == "tool":
            return NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class MessagesRequest(SamplingFields, kw_only=True):
    """The body of both routes."""

    messages: list[Turn]
    system: str | list[Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: ThinkingSwitch | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # where `output_config.format` stood while it was a beta
    chat_template_kwargs: Json | None = None

    def conversation(self, context: Context) -> Conversation:
        if not self.messages:
            raise ValueError("messages is empty")
        messages = as_messages(self.system, self.messages)
        is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        conversation = Conversation(
            messages=fit_to_template(messages, context),
            tools=[_as_function(tool) for tool in self.tools or ()],
            continue_final_message=is_prefill,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort if self.output_config else None,
            thinking=self.thinking,
        )
        return fit_effort(conversation, context)

    def format_grammar(self) -> Grammar | None:
        """Anthropic guarantees the schema or refuses it, which is what OpenAI calls strict."""
        asked = (self.output_config and self.output_config.format) or self.output_format
        return None if asked is None else schema_grammar(asked.schema, strict=True)


def messages(call: Call, context: Context) -> Job:
    asked = _read(call)
    if asked.max_tokens is None:
        raise ValueError("max_tokens is required")
    conversation, choice = asked.conversation(context), asked.tool_choice or _ToolChoice()
    sampling = asked.sampling(context, max_tokens=asked.max_tokens, grammar=asked.one_grammar(asked.format_grammar()))
    options = ChatOptions(
        id=f"msg_{call.key}",
        sampling=sampling,
        tool_choice=choice.as_option(),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_max_tokens=thinking_budget(conversation, context),
        **asked.job_fields(context, MessagesFormatter(sampling.max_tokens)),
    )
    options.stop = [*options.stop, *(asked.stop_sequences or ())]
    return build_job(conversation, options, call, context)


def count_tokens(call: Call, context: Context) -> Reply:
    asked = _read(call)
    model_name(asked.model, context)
    count = count_prompt_tokens(asked.conversation(context), asked.cache_salt, call, context)
    return Reply(msgspec.json.encode({"input_tokens": count}))


def _read(call: Call) -> MessagesRequest:
    refuse_chat_fields(call)
    for name in _NEED_STATE:
        if call.body.get(name):
            raise ValueError(f"{name} is not supported: this server stores nothing and runs no tools")
    return call.read(MessagesRequest)


def _as_function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise ValueError(f"tools of type {tool.type[:100]!r} are not supported: give a tool an input_schema of its own")
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
