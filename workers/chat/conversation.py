"""From OpenAI's messages and tools to the prompt that the model's chat template makes of them."""

import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace.ipc.generation import Prompt
from tailrace.workers.images.reader import load_images
from tailrace.workers.job import Call, Context
from tailrace.workers.text.tokenizer import Tokenizer

Json = dict[str, Any]

_SET_BY_US = {"messages", "tools", "self", "strftime_now"}
_MISTRAL_ID_LENGTH = 9  # its templates refuse any other
_image_reader = lru_cache(maxsize=4)(load_images)


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(Struct):
    function: _CalledFunction
    id: str | None = None


class _ImageUrl(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None


class _Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class Conversation(Struct, kw_only=True):
    """The fields that decide the prompt, of a chat or a /tokenize request."""

    messages: list[_Message] = []
    tools: list[_Tool] | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    disable_chat_template: bool | None = None

    def render(self, call: Call, context: Context) -> str:
        if _image_reader(context.model.folder, context.settings.max_image_pixels) is None and any(
            map(_images_of, self.messages)
        ):
            raise ValueError("this model takes no images")
        tokenizer = context.tokenizer
        tools = call.body.get("tools")  # as the client wrote them, since templates print them key for key
        if self.disable_chat_template:
            return "".join(map(text_of, self.messages))
        template = tokenizer.template_for(with_tools=bool(tools)) or ""
        messages = [_for_template(message, template, _wants_parts(tokenizer)) for message in self.messages]
        variables: Json = {"documents": self.documents, "continue_final_message": bool(self.continue_final_message)}
        if self.reasoning_effort is not None:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        given = self.chat_template_kwargs or {}
        if clashing := _SET_BY_US & given.keys():
            raise ValueError(f"chat_template_kwargs may not set {min(clashing)}")
        prompts = not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        variables = {"add_generation_prompt": prompts, **variables, **given}
        # The time of admission, so that a worker that takes the request over renders the same date.
        variables["strftime_now"] = lambda pattern: time.strftime(pattern, time.localtime(call.created))
        return tokenizer.render_chat(messages, tools or None, **variables)

    def with_images(self, text: str, context: Context, add_special_tokens: bool) -> Prompt | None:
        """The prompt for the rendered `text`, if the messages hold any image."""
        urls = [_url_of(part) for message in self.messages for part in _images_of(message)]
        reader = _image_reader(context.model.folder, context.settings.max_image_pixels)
        if not urls or reader is None:
            return None
        encode = partial(context.encode_prompt, add_special_tokens=add_special_tokens)
        return reader.from_chat(text, urls, encode, context.model.max_model_len)


def text_of(message: _Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    return "\n".join(_text_of_part(part) for part in message.content if part.type != "image_url")


def _images_of(message: _Message) -> list[_Part]:
    return [part for part in message.content if part.type == "image_url"] if isinstance(message.content, list) else []


def _url_of(part: _Part) -> str:
    if part.image_url is None:
        raise ValueError("a content part of type 'image_url' has no image_url")
    return part.image_url if isinstance(part.image_url, str) else part.image_url.url


def _text_of_part(part: _Part) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise ValueError(f"content parts of type {part.type[:100]!r} are not supported")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ValueError(f"a content part of type {part.type!r} has no text")
    return text


def _for_template(message: _Message, template: str, as_parts: bool) -> Json:
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a message of the role {message.role[:100]!r} has no content")
    short_ids = "[TOOL_CALLS]" in template
    return {
        "role": "system" if message.role == "developer" and "developer" not in template else message.role,
        "content": _content_for_template(message, as_parts),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call_for_template(call, short_ids) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, short_ids),
    }


def _content_for_template(message: _Message, as_parts: bool) -> str | list[Json]:
    if isinstance(message.content, list) and _images_of(message):
        return [
            {"type": "image"} if part.type == "image_url" else {"type": "text", "text": _text_of_part(part)}
            for part in message.content
        ]
    return [{"type": "text", "text": text_of(message)}] if as_parts else text_of(message)


def _call_for_template(call: _ToolCall, short_ids: bool) -> Json:
    """Templates expect the arguments as an object. Text that is none, as a model may have written, stays text."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=Json)
    fields = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return fields if call.id is None else {"id": _call_id(call.id, short_ids), **fields}


def _call_id(call_id: str, short: bool) -> str:
    return call_id[-_MISTRAL_ID_LENGTH:].rjust(_MISTRAL_ID_LENGTH, "0") if short else call_id


@lru_cache(maxsize=4)
def _wants_parts(tokenizer: Tokenizer) -> bool:
    """Some templates, mostly of vision models, show a message's text only if it comes as a list of parts."""
    probe = "a probe of the template"

    def shows(content: object) -> bool:
        try:
            return probe in tokenizer.render_chat([{"role": "user", "content": content}])
        except ValueError:
            return False

    return not shows(probe) and shows([{"type": "text", "text": probe}])
