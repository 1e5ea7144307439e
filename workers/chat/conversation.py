"""A conversation, in the shape that chat templates expect, which is OpenAI's. Other protocols translate into it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Json = dict[str, Any]


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None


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
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def as_text(self) -> str:
        if self.type not in ("text", "input_text", "output_text", "refusal"):
            raise ValueError(f"content parts of type {self.type[:100]!r} are not supported")
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise ValueError(f"a content part of type {self.type!r} has no text")
        return text

    def as_url(self) -> str:
        if self.image_url is None:
            raise ValueError("a content part of type 'image_url' has no image_url")
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.as_text() for part in self.content if part.type != "image_url")

    @property
    def images(self) -> list[ContentPart]:
        return [part for part in self.content if part.type == "image_url"] if isinstance(self.content, list) else []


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

    def __post_init__(self) -> None:
        if self.tools:
            msgspec.convert({"tools": self.tools}, _Tools)

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)
