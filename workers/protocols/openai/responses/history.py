"""From the items of a Responses request to the messages of a `Conversation`."""

from typing import Any, Literal

from msgspec import Struct

from tailrace.workers.chat.conversation import CalledFunction, ContentPart, Message, ToolCall, text_part
from tailrace.workers.chat.turns import add_to_assistant_turn
from tailrace.workers.preparing import pause
from tailrace.workers.protocols.openai.responses.tools import Tool, joined_name

STORES_NOTHING = "this server stores nothing, so send the whole history as input"


class Item(Struct):
    """The fields of every type of item that is read."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    status: str | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ContentPart] | None = None
    tools: list[Tool] = []

    def __post_init__(self) -> None:
        self.type = self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def is_unfinished_answer(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")


def as_messages(instructions: str | None, items: list[Item]) -> list[Message]:
    messages = [Message("system", instructions)] if instructions else []
    for item in items:
        pause()
        match item.type:
            case "message" if item.role is None or item.content is None:
                raise ValueError("a message in input needs a role and content")
            case "message" if item.role == "assistant":
                add_to_assistant_turn(messages, parts=_parts(item.content))
            case "message" if item.role:
                messages.append(Message(item.role, [*_parts(item.content)]))
            case "reasoning":  # other servers give only a summary, and what is encrypted only they can read
                texts = [part.text or "" for part in _parts(item.content or item.summary)]
                if any(texts):
                    add_to_assistant_turn(messages, reasoning="\n".join(texts))
            case "function_call" | "custom_tool_call":
                add_to_assistant_turn(messages, call=_call(item))
            case "function_call_output" | "custom_tool_call_output":
                messages.append(Message("tool", [*_parts(item.output)], tool_call_id=item.call_id))
            case "additional_tools":
                pass  # they join the request's own
            case "item_reference" | "compaction":
                raise ValueError(f"items of type {item.type!r} are not supported: {STORES_NOTHING}")
            case _:
                raise ValueError(f"items of type {str(item.type)[:100]!r} are not supported")
    return messages


def _parts(content: str | list[ContentPart] | None) -> list[ContentPart]:
    return [text_part(content)] if isinstance(content, str) else content or []


def _call(item: Item) -> ToolCall:
    if not item.name:
        raise ValueError(f"an item of type {item.type!r} has no name")
    arguments = item.arguments if item.type == "function_call" else {"input": item.input or ""}
    return ToolCall(CalledFunction(joined_name(item.namespace, item.name), arguments), item.call_id)
