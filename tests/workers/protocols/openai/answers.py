"""Asking the in-memory engine as an OpenAI client would, and reading its answer the same way streamed or whole."""

from collections import defaultdict

from tests.rig import Rig
from tests.workers.text.vocabularies import SMOL, real

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BED = {"type": "object", "properties": {"bed": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": BED}} for name in ("water", "weed")]
PARSERS = {"tool_call_parser": "hermes", "reasoning_parser": "think"}


def steps_of(text, size=1):
    ids = real(SMOL).encode(text)
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def saying(*texts, size=1, **settings):
    """An engine whose model says each text and then EOS; a request's seed picks the first."""
    return Rig([steps_of(text, size) for text in texts], **settings)


def body_for(route, **fields):
    return {"seed": 0, "max_tokens": 999, **({"messages": HELLO} if route == CHAT else {"prompt": "Hello"}), **fields}


def ask(rig, route, **fields):
    """The choices and the usage, which must be the same streamed and whole."""
    whole = gather([rig.ask(route, body_for(route, **fields)).json()])
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, done = rig.ask(route, body_for(route, **fields) | streaming).events()
    assert done == "[DONE]"
    assert gather(chunks) == whole
    return whole


def gather(responses):
    choices, usage = defaultdict(_empty_choice), None
    for response in responses:
        if response.get("usage"):
            usage = {name: count for name, count in response["usage"].items() if name.endswith("tokens")}
        for choice in response["choices"]:
            _add(choices[choice["index"]], choice)
    assert sorted(choices) == list(range(len(choices)))
    return [choices[index] for index in range(len(choices))], usage


def _empty_choice():
    return {"text": "", "reasoning": "", "calls": [], "token_ids": [], "logprobs": defaultdict(list)}


def _add(got, choice):
    assert "finish_reason" not in got, "a chunk follows the finish reason"
    message = choice.get("delta") or choice.get("message") or {}
    assert message.get("reasoning") == message.get("reasoning_content")
    got["text"] += choice.get("text") or message.get("content") or ""
    got["reasoning"] += message.get("reasoning", "")
    got["token_ids"] += choice.get("token_ids", [])
    for name, column in (choice["logprobs"] or {}).items():
        got["logprobs"][name] += column
    for call in message.get("tool_calls", []):
        if "name" in call["function"]:
            got["calls"].append([call["function"]["name"], ""])
        assert call.get("index", len(got["calls"]) - 1) == len(got["calls"]) - 1
        got["calls"][-1][1] += call["function"]["arguments"]
    if choice["finish_reason"]:
        got |= {"finish_reason": choice["finish_reason"], "stop_reason": choice["stop_reason"]}
