"""Asking the Responses and Messages APIs, and reading a stream as strictly as their clients' types allow."""

import json

import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.rig import Rig
from tests.workers.protocols.cases import Watched, tokenizer, trace_of
from tests.workers.protocols.openai.answers import BED, HELLO, PARSERS

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
BODIES = {
    RESPONSES: {"input": HELLO, "tools": [{"type": "function", "name": "water", "parameters": BED}], "seed": 0},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "water", "input_schema": BED}], "max_tokens": 999, "seed": 0},
}
SHOWS_ALL = "{{ {'messages': messages, 'tools': tools, 'thinks': enable_thinking | default(none)} | tojson }}"

_RESPONSE_EVENT, _MESSAGE_EVENT = map(pydantic.TypeAdapter, (ResponseStreamEvent, RawMessageStreamEvent))


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TURN = "<think>Dry 🦉.</think>First." + call("water", '{"bed": "é \\"a\\""}') + "\n" + call("water", "{}") + "Then."


def saying(text, **settings):
    """Seed 0 plays one token a step, seed 1 three, and seed 2 all at once."""
    return Rig(trace_of(text), **PARSERS | settings)


def started(route, body, **settings):
    return Watched(**PARSERS | settings).started(route, body)


def prompt_of(route, body, template=SHOWS_ALL):
    return tokenizer().decode(list(started(route, body, chat_template=template).token_ids))


def named_events(data):
    events = []
    for frame in data.decode().removesuffix("\n\n").split("\n\n"):
        name, payload = frame.split("\n")
        events.append(json.loads(payload.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def fold_response(events):
    """The last event's response, once the events before it are seen to build the same."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
    created, in_progress, *inner, last = events
    final = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], last["type"]) == (final["id"], f"response.{final['status']}")
    for index, item in enumerate(final["output"]):
        count = sum(event["output_index"] == index for event in inner)
        (added, *between, done), inner = inner[:count], inner[count:]
        assert (added["type"], added["item"]["id"], done["item"]) == ("response.output_item.added", item["id"], item)
        assert not item_text(added["item"]) and {event["item_id"] for event in between} == {item["id"]}
        assert "".join(event.get("delta", "") for event in between) == item_text(item)
    assert not inner
    return final


def item_text(item):
    return item.get("arguments", item.get("input", "".join(part["text"] for part in item.get("content", []))))


def fold_message(events):
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
    start, *inner, end, stop = events
    assert [event["type"] for event in (start, end, stop)] == ["message_start", "message_delta", "message_stop"]
    assert all(end["usage"][name] == start["message"]["usage"][name] for name in end["usage"] if "input" in name)
    blocks, fields = [], None
    for event in inner:
        if event["type"] == "content_block_start":
            assert fields is None
            blocks.append(None)
            fields = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            [name] = event["delta"].keys() - {"type"}
            fields[name] = fields.get(name, "") + event["delta"][name]
        else:
            if "input" in fields:
                fields["input"] = json.loads(fields.pop("partial_json"))
            blocks[-1], fields = fields, None
        assert event["index"] == len(blocks) - 1
    return start["message"] | end["delta"] | {"content": blocks, "usage": end["usage"]}


def fold(route, data):
    return (fold_response if route == RESPONSES else fold_message)(named_events(data))


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    unique = ("id", "call_id", "signature", "created_at")
    return {name: without_ids(each) for name, each in value.items() if name not in unique}


def ask(rig, route, **fields):
    """The response without its ids, which must be the same streamed and whole, and under each split."""
    answers = []
    for seed in range(3):
        body = BODIES[route] | {"seed": seed} | fields
        whole = rig.ask(route, body | {"cache_salt": str(len(rig.answers))}).json()
        (Response if route == RESPONSES else Message).model_validate(whole)
        stream = rig.ask(route, body | {"stream": True, "cache_salt": str(len(rig.answers))})
        answers += without_ids([whole, fold(route, stream.data)])
    assert answers == answers[:1] * 6
    return answers[0]
