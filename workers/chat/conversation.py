"""A conversation, in the shape that chat templates expect, which is OpenAI's. Other protocols translate into it.

Clients spell the same things in several ways. Each record brings them to one as it is built.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Json = dict[str, Any]

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_THOUGHT_TYPES = ("thinking", "reasoning", "redacted_thinking")


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | Annotated[list[None], Meta(max_length=0)] | None = None  # PHP writes an empty map as []


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Tools(Struct):
    tools: list[_Tool]


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    """One entry of a message's `content` list: text, an image or reasoning, by its `type`."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    thinking: "str | list[ContentPart] | None" = None  # Mistral's clients send the list

    def __post_init__(self) -> None:
        if self.type == "input_image":  # its name in the Responses API
            self.type = "image_url"

    def as_text(self) -> str:
        if self.type not in _TEXT_TYPES:
            raise ValueError(f"content parts of type {self.type[:100]!r} are not supported")
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise ValueError(f"a content part of type {self.type!r} has no text")
        return text

    def as_thought(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.text or "" for part in self.thinking)
        return self.thinking or self.text or ""

    def as_url(self) -> str:
        if self.image_url is None:
            raise ValueError("an image has no image_url; a file_id cannot stand for it, since no files are stored")
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


def text_part(text: str) -> ContentPart:
    return ContentPart("text", text)


class Message(Struct):
    """One message of a chat, in OpenAI's form."""

    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None  # with the role "function", what OpenAI had before tools

    def __post_init__(self) -> None:
        if self.function_call is not None and not self.tool_calls:
            self.tool_calls = [ToolCall(self.function_call, self.function_call.name)]
        if self.role == "function":
            self.role, self.tool_call_id = "tool", self.tool_call_id or self.name
        if self.content is None and self.role == "tool":
            self.content = ""
        elif self.role == "assistant" and isinstance(self.content, list):
            parts = self.parts
            thoughts = [part.as_thought() for part in parts if part.type in _THOUGHT_TYPES]
            self.content = [part for part in parts if part.type not in _THOUGHT_TYPES]
            self.reasoning = self.reasoning or "\n".join(filter(None, thoughts)) or None

    @property
    def parts(self) -> list[ContentPart]:
        content = [self.content] if isinstance(self.content, str) else self.content or []
        return [text_part(part) if isinstance(part, str) else part for part in content]

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.as_text() for part in self.parts if part.type != "image_url")

    @property
    def images(self) -> list[ContentPart]:
        return [part for part in self.parts if part.type == "image_url"] if isinstance(self.content, list) else []

    def extend(self, parts: Sequence[ContentPart]) -> None:
        if not isinstance(self.content, list):
            self.content = [self.content] if self.content else []
        self.content += parts


class ThinkingSwitch(Struct):
    """`thinking` as Anthropic, DeepSeek and GLM have it, and `reasoning` as OpenRouter and the Responses API do."""

    type: str | None = None  # "disabled", or one of several ways to be on
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None


class Conversation(Struct, kw_only=True):
    """All that decides the text of a prompt."""

    messages: list[Message] = []
    tools: list[Any] | None = None  # dicts, kept as the client wrote them, since templates print them key for key
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    disable_chat_template: bool | None = None
    # Other spellings, which end up in the fields above.
    functions: list[Any] | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingSwitch | bool | None = None
    reasoning: ThinkingSwitch | bool | None = None

    def __post_init__(self) -> None:
        if self.functions:
            if self.tools:
                raise ValueError("give either tools or functions")
            self.tools = [{"type": "function", "function": function} for function in self.functions]
        if self.tools:
            msgspec.convert({"tools": self.tools}, _Tools)
            self.tools = list(map(_with_maps, self.tools))
        for switch in (self.enable_thinking, self.thinking, self.reasoning):
            if isinstance(switch, ThinkingSwitch):
                self.reasoning_effort = self.reasoning_effort or switch.effort
                switch = switch.enabled if switch.type is None else switch.type != "disabled"
            if switch is not None:
                self.chat_template_kwargs = {"enable_thinking": switch} | (self.chat_template_kwargs or {})

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)

    @property
    def thinking_budget(self) -> int | None:
        switches = [switch for switch in (self.thinking, self.reasoning) if isinstance(switch, ThinkingSwitch)]
        budgets = (budget for switch in switches for budget in (switch.budget_tokens, switch.max_tokens))
        return next((budget for budget in budgets if budget is not None and budget >= 0), None)  # -1 is no limit


def function_tool(name: str | None, description: str | None, parameters: object, strict: bool | None) -> Json:
    """A tool of another protocol, with the keys and the order that an OpenAI chat client would have given it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _with_maps(tool: Json) -> Json:
    """PHP writes an empty map as [], on which templates fail."""
    parameters = tool["function"].get("parameters")
    if parameters == [] or (parameters and parameters.get("properties") == []):
        parameters = (parameters or {"type": "object"}) | {"properties": {}}
        return tool | {"function": tool["function"] | {"parameters": parameters}}
    return tool
