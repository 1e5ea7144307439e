"""From Anthropic's system prompt and messages of blocks to the messages of a `Conversation`."""

from typing import Any, Literal

from msgspec import Struct

from tailrace.workers.chat.conversation import CalledFunction, ContentPart, Message, ToolCall, text_part
from tailrace.workers.chat.turns import add_to_assistant_turn
from tailrace.workers.preparing import pause

# Claude Code's first system block. It holds a hash that differs between conversations, so they would share no prefix.
_BILLING = "x-anthropic-billing-header:"


class _Source(Struct):
    type: str
    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    """The fields of every type of block that is read."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: _Source | str | None = None  # a search result's is its address
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


def as_messages(system: str | list[Block] | None, turns: list[Turn]) -> list[Message]:
    messages = _system_messages(system)
    for turn in turns:
        pause()
        if turn.role == "system":
            messages += _system_messages(turn.content)
        elif turn.role == "assistant":
            _add_assistant(messages, _blocks(turn.content))
        else:
            _add_user(messages, _blocks(turn.content))
    return messages


def _system_messages(content: str | list[Block] | None) -> list[Message]:
    texts = [part.as_text() for part in _parts(content)]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    return [Message("system", "\n".join(filter(None, texts)))] if any(texts) else []


def _add_assistant(messages: list[Message], blocks: list[Block]) -> None:
    add_to_assistant_turn(messages)
    for block in blocks:
        if block.type == "thinking":
            add_to_assistant_turn(messages, reasoning=block.thinking)
        elif block.type == "tool_use":
            if not block.name:
                raise ValueError("a tool_use block has no name")
            add_to_assistant_turn(messages, call=ToolCall(CalledFunction(block.name, block.input), block.id))
        elif block.type != "redacted_thinking":  # only Anthropic can read those
            add_to_assistant_turn(messages, parts=_parts([block]))


def _add_user(messages: list[Message], blocks: list[Block]) -> None:
    """Templates expect the results right after their calls, so they go ahead of the message's own text."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        parts = [text_part("Error:")] if result.is_error else []  # no template has a field for it
        messages.append(Message("tool", [*parts, *_parts(result.content)], tool_call_id=result.tool_use_id))
    own = _parts([block for block in blocks if block.type != "tool_result"])
    if own or not results:
        messages.append(Message("user", [*own]))


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _parts(content: str | list[Block] | None) -> list[ContentPart]:
    return [part for block in _blocks(content) for part in _parts_of(block)]


def _parts_of(block: Block) -> list[ContentPart]:
    source = block.source
    headings = [text_part(text) for text in (block.title, block.context) if text]
    match block.type, source:
        case "text", _:
            return [ContentPart("text", block.text)]
        case "tool_reference", _:  # what Claude Code's tool search finds; every tool is in the prompt already
            return [ContentPart("text", block.tool_name)]
        case "search_result", str():
            return [*headings, text_part(source), *_parts(block.content)]
        case "image", _Source(type="base64"):
            return [ContentPart("image_url", image_url=f"data:{source.media_type};base64,{source.data}")]
        case "image", _Source(type="url"):
            return [ContentPart("image_url", image_url=source.url)]
        case "document", _Source(type="text" | "content"):
            return headings + _parts(source.data or source.content)
        case "image" | "document", _Source():
            raise ValueError(f"{block.type} blocks with a source of type {source.type[:100]!r} are not supported")
        case "image" | "document" | "search_result", _:
            raise ValueError(f"a block of type {block.type!r} has no source")
    raise ValueError(f"content blocks of type {block.type[:100]!r} are not supported here")
