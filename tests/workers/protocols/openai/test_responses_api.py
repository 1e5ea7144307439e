"""/v1/responses."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.ipc.generation import Grammar
from tailrace.workers.protocols.openai.responses.tools import CustomInput
from tests.workers.protocols import agents
from tests.workers.protocols.agents import BED, BODIES, CHAT, HELLO, RESPONSES, TURN, call, item_text, prompt_of, saying
from tests.workers.protocols.cases import tokenizer

BODY = BODIES[RESPONSES]
WATER = BODY["tools"][0]
TOOLS = [
    {"type": "namespace", "name": "beds", "description": "", "tools": [WATER]},
    {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "web_search"},
]


@pytest.fixture(scope="module")
def rig():
    return saying(TURN)


def ask(rig, **fields):
    return agents.ask(rig, RESPONSES, **fields)


def test_items_come_in_the_order_that_the_model_wrote_them(rig):
    response = ask(rig)
    assert [(item["type"], item_text(item)) for item in response["output"]] == [
        ("reasoning", "Dry 🦉."),
        ("message", "First."),
        ("function_call", '{"bed": "é \\"a\\""}'),
        ("function_call", "{}"),
        ("message", "Then."),
    ]
    assert (response["status"], response["store"]) == ("completed", False)
    assert response["usage"]["output_tokens"] == len(tokenizer().encode(TURN)) + 1
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(tokenizer().encode("Dry 🦉."))


@pytest.mark.parametrize(("left_out", "status"), [('\\"a\\""}', "incomplete"), ("\n</tool_call>", "completed")])
def test_the_limit_leaves_a_call_incomplete_only_if_it_cuts_the_arguments(rig, left_out, status):
    response = ask(rig, max_output_tokens=len(tokenizer().encode(TURN.partition(left_out)[0])))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "completed", status]


def test_output_sent_back_as_input_makes_the_prompt_of_the_same_chat(rig):
    output = rig.ask(RESPONSES, BODY).json()["output"]
    ids = [item["call_id"] for item in output[2:4]]
    results = [
        {"type": "function_call_output", "call_id": ids[0], "output": [{"type": "input_text", "text": "wet"}]},
        {"type": "function_call_output", "call_id": ids[1], "output": None},
    ]
    calls = [{"id": i["call_id"], "function": {"name": "water", "arguments": i["arguments"]}} for i in output[2:4]]
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning": "Dry 🦉.", "content": "First.\nThen.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": "wet"},
        {"role": "tool", "tool_call_id": ids[1], "content": ""},
    ]
    tools = [{"type": "function", "function": {"name": "water", "parameters": BED}}]
    body = BODY | {"instructions": "Be brief.", "input": HELLO + output + results, "reasoning": {"effort": "none"}}
    assert prompt_of(RESPONSES, body) == prompt_of(CHAT, {"messages": chat, "tools": tools, "reasoning_effort": "none"})
    counted = rig.ask(RESPONSES + "/input_tokens", body).json()["input_tokens"]
    assert counted == rig.ask(RESPONSES, body).json()["usage"]["input_tokens"]


def test_the_model_sees_namespaced_and_custom_tools_as_functions_and_the_client_gets_them_back():
    response = ask(saying(call("beds__water", "{}") + call("note", json.dumps({"input": 'a\n"🦉"'}))), tools=TOOLS)
    watering, noting = response["output"]
    assert (watering["namespace"], watering["name"]) == ("beds", "water")
    assert (noting["type"], noting["name"], noting["input"]) == ("custom_tool_call", "note", 'a\n"🦉"')
    assert response["tools"] == TOOLS[:2]

    seen = json.loads(prompt_of(RESPONSES, {"input": [*HELLO, watering, noting], "tools": TOOLS}))
    assert [tool["function"]["name"] for tool in seen["tools"]] == ["beds__water", "note"]
    assert "start: /.+/" in seen["tools"][1]["function"]["parameters"]["properties"]["input"]["description"]
    assert [each["function"] for each in seen["messages"][-1]["tool_calls"]] == [
        {"name": "beds__water", "arguments": {}},
        {"name": "note", "arguments": {"input": 'a\n"🦉"'}},
    ]


def custom_input(*pieces):
    reader = CustomInput()
    return "".join(map(reader.feed, pieces)) + reader.finish(False)


@settings(derandomize=True, deadline=None, database=None)
@given(text=st.text('a"\\\n🦉é u'), is_ascii=st.booleans())
def test_a_custom_tools_text_is_unwrapped_under_any_split(text, is_ascii):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    assert custom_input(arguments) == custom_input(*arguments) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": "x", "input": "a"}', "a"),
        ('{"input": "a", "why": "x"}', "a"),
        ('{"input": "say "hi" \\d \\ud83d!"}', 'say "hi" \\d ?!'),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_no_text_is_lost_when_the_model_wraps_it_badly(arguments, text):
    assert custom_input(arguments) == custom_input(*arguments) == text


def test_settings_reach_the_rank():
    wanted = {"format": {"type": "json_schema", "name": "x", "schema": {"type": "null"}, "strict": True}}
    body = {"input": "Hi", "max_output_tokens": 7, "temperature": 0.5, "top_k": 3, "text": wanted}
    sampling = agents.started(RESPONSES, body).sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k) == (7, 0.5, 3)
    assert sampling.grammar == Grammar("json_schema", '{"type":"null"}', ('{"type":"null"}',))


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "note"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "note"}]},
    ],
)
def test_a_call_can_be_forced(choice):
    grammar = agents.started(RESPONSES, {"input": "Hi", "tools": TOOLS, "tool_choice": choice}).sampling.grammar.text
    assert "note" in grammar and "water" not in grammar


def test_an_unfinished_answer_is_continued():
    body = {"input": [*HELLO, {"role": "assistant", "content": "Good", "status": "incomplete"}]}
    assert prompt_of(RESPONSES, body, None).endswith("assistant\nGood")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"), ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"), ({"prompt": {"id": "p"}}, "prompt"), ({"input": []}, "input is empty"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"), ({"input": [{"type": "mcp_call"}]}, "mcp_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user"}]}, "content"), ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "no name"),
        ({"tools": [*TOOLS, WATER | {"name": "beds__water"}]}, "beds__water"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"top_logprobs": 2}, "top_logprobs"), ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"n": 2}, "n is not"), ({"max_output_tokens": -2}, "max_output_tokens"),
    ],
    ids=lambda value: ascii(value)[:30],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(rig, change, cause):
    answer = rig.ask(RESPONSES, BODY | change)
    assert answer.status == 400 and cause in answer.error.message
