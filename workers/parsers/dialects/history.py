"""What some families' chat templates demand of a conversation's earlier calls."""

from collections import deque
from itertools import takewhile

from tailrace.workers.parsers.schema import Json

_MISTRAL_ID_LENGTH = 9


def shorten_ids(messages: list[Json]) -> None:
    """Mistral's templates refuse an id of any other length."""
    for message in messages:
        for holder, field in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls") or ())]:
            if holder.get(field) is not None:
                holder[field] = holder[field][-_MISTRAL_ID_LENGTH:].rjust(_MISTRAL_ID_LENGTH, "0")


def numbered_call_id(digits: str, index: int, name: str) -> str:
    return f"functions.{name}:{index}"


def number_ids(messages: list[Json]) -> None:
    """Kimi's templates show a call's id in place of its name, and the model copies the form that it sees."""
    renamed, count = {}, 0
    for message in messages:
        for call in message.get("tool_calls") or ():
            renamed[call.get("id")] = call["id"] = numbered_call_id("", count, call["function"]["name"])
            count += 1
        if message.get("tool_call_id") is not None:
            message["tool_call_id"] = renamed.get(message["tool_call_id"], message["tool_call_id"])


def fold_preambles(messages: list[Json]) -> None:
    """gpt-oss's template refuses calls that come with both reasoning and text, though the model writes such turns."""
    for message in messages:
        if message.get("tool_calls") and message.get("reasoning_content") and isinstance(message["content"], str):
            parts = message["reasoning_content"], message["content"]
            message |= {"reasoning_content": "\n".join(filter(None, parts)), "content": ""}


def one_call_a_turn(messages: list[Json]) -> None:
    """Llama 3's template refuses several calls in a turn, and gpt-oss's shows only the first. Each gets its own."""
    left, split = deque(messages), []
    while left:
        message = left.popleft()
        if len(calls := message.get("tool_calls") or ()) < 2:
            split.append(message)
            continue
        results = [left.popleft() for _ in list(takewhile(lambda each: each["role"] == "tool", left))]
        ids = [call.get("id") for call in calls]
        by_call: list[list[Json]] = [[] for _ in calls]
        for place, result in enumerate(results):
            named = result.get("tool_call_id")
            by_call[ids.index(named) if named and ids.count(named) == 1 else min(place, len(calls) - 1)].append(result)
        for call, own in zip(calls, by_call, strict=True):
            split += [message | {"tool_calls": [call]}, *own]
            message = message | {"content": "", "reasoning_content": None}
    messages[:] = split


def fit_for_harmony(messages: list[Json]) -> None:
    fold_preambles(messages)
    one_call_a_turn(messages)
