"""The other ways in which real clients say the same things."""

import json

import pytest

from tailrace.ipc.generation import Grammar
from tests.workers.protocols.agents import BED, CHAT, HELLO, call, prompt_of, saying, started

COMPLETIONS = "/v1/completions"
NULL = {"type": "null"}
OF_NULL = Grammar("json_schema", '{"type":"null"}')


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"max_tokens": 256.0, "top_k": "5", "ignore_eos": 1}, {"max_tokens": 256, "top_k": 5, "ignore_eos": True}),
        ({"temperature": "0.7", "ignore_eos": "false"}, {"temperature": 0.7, "ignore_eos": False}),
        ({"n_predict": -1, "seed": -1}, {"max_tokens": None, "seed": None}),
        ({"max_tokens": 2**53 - 1, "seed": -2}, {"max_tokens": None, "seed": -2}),
        ({"n_predict": 7, "repeat_penalty": 1.1}, {"max_tokens": 7, "repetition_penalty": 1.1}),
        ({"logprobs": False}, {"logprobs": None}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": 3}, {"logprobs": 3}),
        ({"json_schema": NULL}, {"grammar": OF_NULL}),
        ({"response_format": {"type": "json_object", "schema": NULL}}, {"grammar": OF_NULL}),
        ({"response_format": {"type": "json_schema", "schema": NULL}}, {"grammar": OF_NULL}),
        ({"grammar": 'root ::= "a"'}, {"grammar": Grammar("grammar", 'root ::= "a"')}),
        ({"regex": "a", "grammar": ""}, {"grammar": Grammar("regex", "a")}),
    ],
    ids=lambda value: ascii(value)[:40],
)
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_sampling_fields(route, given, meant):
    sampling = started(route, {"messages": HELLO, "prompt": "Hi", "max_tokens": 1} | given).sampling
    assert {name: getattr(sampling, name) for name in meant} == meant


def test_minus_one_lifts_the_limit_of_a_chat_but_not_of_a_completion():
    assert started(CHAT, {"messages": HELLO, "max_tokens": -1}).sampling.max_tokens is None
    assert "send null for no limit" in saying("").ask(COMPLETIONS, {"prompt": "Hi", "max_tokens": -1}).error.message


@pytest.mark.parametrize("wrong", [{"max_tokens": 2.5}, {"temperature": "nan"}, {"stream": 2}, {"typical_p": 0.5}])
def test_a_value_that_could_mean_two_things_or_nothing_is_still_refused(wrong):
    assert min(wrong) in saying("").ask(CHAT, {"messages": HELLO} | wrong).error.message


def said(*parts):
    return {"messages": [{"role": "assistant", "content": [*parts, "Four."]}]}


def tool(parameters):
    return {"tools": [{"type": "function", "function": {"name": "water", "parameters": parameters}}]}


THOUGHT = {"messages": [{"role": "assistant", "reasoning_content": "Add.", "content": "Four."}]}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CALLED = {"name": "water", "arguments": "{}"}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (said({"type": "thinking", "thinking": "Add."}, {"type": "redacted_thinking", "data": "x"}), THOUGHT),
        (said({"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]}), THOUGHT),
        (said({"type": "reasoning", "text": "Add."}), THOUGHT),
        ({"messages": [{"role": "tool", "content": None}]}, {"messages": [{"role": "tool", "content": ""}]}),
        (
            {"messages": [{"role": "user", "content": "\ud83d \udc00 🦉 \\ud83d"}]},
            {"messages": [{"role": "user", "content": "\ufffd \ufffd 🦉 \\ud83d"}]},
        ),
        ({"enable_thinking": False}, NO_THINKING),
        ({"thinking": {"type": "disabled"}}, NO_THINKING),
        ({"reasoning": {"enabled": False}}, NO_THINKING),
        ({"reasoning": {"effort": "none"}}, NO_THINKING),
        (tool([]), tool({"type": "object", "properties": {}})),
        (tool({"type": "object", "properties": []}), tool({"type": "object", "properties": {}})),
        ({"functions": [{"name": "water", "parameters": BED}]}, tool(BED)),
        (
            {"messages": [{"role": "assistant", "function_call": CALLED}, {"role": "function", "name": "water"}]},
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"id": "water", "function": CALLED}]},
                    {"role": "tool", "name": "water", "tool_call_id": "water", "content": ""},
                ]
            },
        ),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_conversations(given, meant):
    assert prompt_of(CHAT, {"messages": HELLO} | given) == prompt_of(CHAT, {"messages": HELLO} | meant)


def test_the_switch_reaches_a_template_that_calls_it_thinking():
    assert prompt_of(CHAT, {"messages": HELLO, "thinking": {"type": "enabled"}}, "{{ thinking }}") == "True"


def test_a_request_with_functions_gets_one_function_call():
    rig, body = saying(call("water", "{}") * 2), {"messages": HELLO, "functions": [{"name": "water"}], "seed": 0}
    [choice] = rig.ask(CHAT, body).json()["choices"]
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (CALLED, "function_call")
    chunks = [event["choices"][0] for event in rig.ask(CHAT, body | {"stream": True}).events()[:-1]]
    assert "".join(chunk["delta"].get("function_call", {}).get("arguments", "") for chunk in chunks) == "{}"
    assert chunks[-1]["finish_reason"] == "function_call" and "tool_calls" not in json.dumps([choice, chunks])
    assert "water" in started(CHAT, body | {"function_call": {"name": "water"}}).sampling.grammar.text


def test_tgis_two_routes_settle_whether_to_stream():
    rig, body = saying("Fine."), {"inputs": "Hi", "parameters": {"seed": 0, "do_sample": "false"}}
    assert rig.ask("/generate", body | {"stream": True}).json()["generated_text"] == "Fine."
    assert rig.ask("/generate_stream", body).events()[-1]["generated_text"] == "Fine."
