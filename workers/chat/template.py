"""From a conversation to the prompt that the model's chat template makes of it."""

import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from tailrace.ipc.generation import Prompt
from tailrace.workers.chat.conversation import Conversation, Json, Message, ToolCall
from tailrace.workers.images.reader import load_images
from tailrace.workers.job import Context
from tailrace.workers.parsers.dialect import BARE_JSON, Dialect
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.text.tokenizer import Tokenizer

_SET_BY_US = {"messages", "tools", "self", "strftime_now"}
_image_reader = lru_cache(maxsize=4)(load_images)


def render(conversation: Conversation, created: int, context: Context) -> str:
    """`created` is the template's clock: the time of admission, so that every worker renders the same date."""
    if _image_reader(context.model.folder, context.settings.max_image_pixels) is None and conversation.has_images:
        raise ValueError("this model takes no images")
    if conversation.disable_chat_template:
        return "".join(message.text for message in conversation.messages)
    tokenizer = context.tokenizer
    template = tokenizer.template_for(with_tools=bool(conversation.tools)) or ""
    dialect = choose_dialect("tool", None, template) or BARE_JSON  # the template's own, whichever parser is named
    messages = [_for_template(each, template, dialect, _wants_parts(tokenizer)) for each in conversation.messages]
    return tokenizer.render_chat(messages, conversation.tools or None, **_variables(conversation, created))


def prompt_with_images(
    conversation: Conversation, text: str, context: Context, add_special_tokens: bool
) -> Prompt | None:
    """The prompt for the rendered `text`, if the messages hold any image."""
    urls = [part.as_url() for message in conversation.messages for part in message.images]
    reader = _image_reader(context.model.folder, context.settings.max_image_pixels)
    if not urls or reader is None:
        return None
    encode = partial(context.encode_prompt, add_special_tokens=add_special_tokens)
    return reader.from_chat(text, urls, encode, context.model.max_model_len)


def _variables(conversation: Conversation, created: int) -> Json:
    given = conversation.chat_template_kwargs or {}
    if clashing := _SET_BY_US & given.keys():
        raise ValueError(f"chat_template_kwargs may not set {min(clashing)}")
    continues, opens_turn = bool(conversation.continue_final_message), conversation.add_generation_prompt
    variables: Json = {
        "documents": conversation.documents,
        "continue_final_message": continues,
        "add_generation_prompt": not continues if opens_turn is None else opens_turn,
        "strftime_now": lambda pattern: time.strftime(pattern, time.localtime(created)),
    }
    if (effort := conversation.reasoning_effort) is not None:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables | given


def _for_template(message: Message, template: str, dialect: Dialect, as_parts: bool) -> Json:
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a message of the role {message.role[:100]!r} has no content")
    return {
        "role": "system" if message.role == "developer" and "developer" not in template else message.role,
        "content": _content_for_template(message, as_parts),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call_for_template(call, dialect) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id and dialect.id_for_template(message.tool_call_id),
    }


def _content_for_template(message: Message, as_parts: bool) -> str | list[Json]:
    if isinstance(message.content, list) and message.images:
        return [
            {"type": "image"} if part.type == "image_url" else {"type": "text", "text": part.as_text()}
            for part in message.content
        ]
    return [{"type": "text", "text": message.text}] if as_parts else message.text


def _call_for_template(call: ToolCall, dialect: Dialect) -> Json:
    """Templates expect the arguments as an object. Other text, which a model may well have written, stays text."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=Json)
    fields = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return fields if call.id is None else {"id": dialect.id_for_template(call.id), **fields}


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
