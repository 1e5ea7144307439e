"""/v1/messages."""

import base64
import io
import json

import jiter
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tailrace.ipc.api_errors import ANTHROPIC_ERRORS
from tailrace.workers.protocols.anthropic.tool_input import INVALID_JSON, ToolInput
from tests.rig import Rig
from tests.workers.protocols import agents
from tests.workers.protocols.agents import BED, BODIES, CHAT, HELLO, MESSAGES, TURN, prompt_of, saying

BODY = BODIES[MESSAGES]


@pytest.fixture(scope="module")
def rig():
    return saying(TURN)


def ask(rig, **fields):
    return agents.ask(rig, MESSAGES, **fields)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def test_blocks_come_in_the_order_that_the_model_wrote_them(rig):
    assert ask(rig)["content"] == [
        {"type": "thinking", "thinking": "Dry 🦉."},
        {"type": "text", "text": "First."},
        {"type": "tool_use", "name": "water", "input": {"bed": 'é "a"'}},
        {"type": "tool_use", "name": "water", "input": {}},
        {"type": "text", "text": "Then."},
    ]


@pytest.mark.parametrize(
    ("change", "reason", "sequence"),
    [
        ({}, "tool_use", None),
        ({"tool_choice": {"type": "none"}}, "end_turn", None),
        ({"stop_sequences": ["hen"]}, "stop_sequence", "hen"),
        ({"max_tokens": 40}, "max_tokens", None),
    ],
)
def test_stop_reasons(rig, change, reason, sequence):
    message = ask(rig, **change)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


def test_a_limit_beyond_the_context_is_taken_and_the_contexts_end_has_its_own_reason():
    message = ask(saying(TURN, max_model_len=48), max_tokens=32000)
    assert message["stop_reason"] == "model_context_window_exceeded"


def test_input_tokens_leave_out_the_cached_ones_and_the_billing_block_does_not_defeat_the_cache(rig):
    def body(mark):
        return BODY | {"system": [text(f"x-anthropic-billing-header: cc_version={mark};"), text("Be brief. " * 20)]}

    cold, warm = (rig.ask(MESSAGES, body(mark)).json()["usage"] for mark in "ab")
    counted = rig.ask(MESSAGES + "/count_tokens", body("c") | {"max_tokens": None}).json()["input_tokens"]
    assert (cold["input_tokens"], cold["cache_read_input_tokens"]) == (counted, 0)
    assert warm["input_tokens"] == counted - warm["cache_read_input_tokens"] <= 16
    assert rig.ask(MESSAGES + "/count_tokens", user(text("word " * 9000))).json()["input_tokens"] > 9000


def test_content_sent_back_makes_the_prompt_of_the_same_chat(rig):
    content = rig.ask(MESSAGES, BODY).json()["content"]
    first, second = (block["id"] for block in content[2:4])
    source = {"type": "text", "media_type": "text/plain", "data": "Beans."}
    answers = [
        text("Go on."),
        {"type": "tool_result", "tool_use_id": first, "content": [text("dry")], "is_error": True},
        {"type": "tool_result", "tool_use_id": second},
        {"type": "document", "title": "Diary", "source": source},
    ]
    said = [{"type": "redacted_thinking", "data": "x"}, *content]
    history = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": answers}]
    calls = [{"id": b["id"], "function": {"name": "water", "arguments": json.dumps(b["input"])}} for b in content[2:4]]
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning": "Dry 🦉.", "content": "First.\nThen.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "Error:\ndry"},
        {"role": "tool", "tool_call_id": second, "content": ""},
        {"role": "user", "content": "Go on.\nDiary\nBeans."},
    ]
    tools = [{"type": "function", "function": {"name": "water", "parameters": BED}}]
    ours = prompt_of(MESSAGES, BODY | {"system": "Be brief.", "messages": history})
    assert ours == prompt_of(CHAT, {"messages": chat, "tools": tools})


def test_a_final_assistant_message_is_continued():
    body = BODY | {"messages": [*HELLO, {"role": "assistant", "content": "Good"}]}
    assert prompt_of(MESSAGES, body, None).endswith("assistant\nGood")


def test_an_image_reaches_the_rank_as_in_a_chat():
    Image.new("RGB", (64, 8), "green").save(png := io.BytesIO(), "PNG")
    data, vision = base64.b64encode(png.getvalue()).decode(), "HuggingFaceTB/SmolVLM-256M-Instruct"
    ours = user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
    chat = user({"type": "image_url", "image_url": f"data:image/png;base64,{data}"})
    [image] = agents.started(MESSAGES, ours | {"max_tokens": 1}, model=vision).images
    assert [image] == agents.started(CHAT, chat, model=vision).images
    refused = Rig(model=vision, max_model_len=64).ask(MESSAGES, ours | {"max_tokens": 1})
    assert b"prompt is too long" in ANTHROPIC_ERRORS.body(refused.error)


@pytest.mark.parametrize(("thinking", "is_on"), [(None, None), ("disabled", False), ("adaptive", True)])
def test_thinking_is_switched_in_the_template(thinking, is_on):
    body = BODY | {"thinking": thinking and {"type": thinking}}
    assert json.loads(prompt_of(MESSAGES, body))["thinks"] is is_on


def test_settings_reach_the_rank():
    wanted = {"format": {"type": "json_schema", "schema": {"type": "null"}}}
    body = BODY | {
        "tools": [],
        "top_k": 3,
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": wanted,
    }
    sampling = agents.started(MESSAGES, body).sampling
    assert (sampling.top_k, sampling.thinking.max_tokens) == (3, 5)
    assert sampling.grammar.strict_schemas == (sampling.grammar.text,) == ('{"type":"null"}',)
    assert agents.started(MESSAGES, body, reasoning_parser="none").sampling.thinking is None
    for choice in ({"type": "any"}, {"type": "tool", "name": "water"}):
        assert "water" in agents.started(MESSAGES, BODY | {"tool_choice": choice}).sampling.grammar.text


def test_parallel_calls_can_be_turned_off(rig):
    content = ask(rig, tool_choice={"type": "auto", "disable_parallel_tool_use": True})["content"]
    assert [block["type"] for block in content].count("tool_use") == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"), ({"messages": []}, "messages"), ({"container": "c"}, "container"),
        ({"mcp_servers": [{}]}, "mcp_servers"), ({"tools": [{"type": "bash_20250124", "name": "b"}]}, "bash_20250124"),
        ({"tools": [{"input_schema": {}}]}, "name"), ({"tool_choice": {"type": "tool", "name": "sing"}}, "sing"),
        (user({"type": "document", "source": {"type": "base64"}}), "document"), (user({"type": "image"}), "no source"),
        (user({"type": "image", "source": {"type": "file"}}), "'file'"), (user({"type": "tool_use"}), "tool_use"),
    ],
    ids=lambda value: ascii(value)[:30],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(rig, change, cause):
    answer = rig.ask(MESSAGES, BODY | change)
    assert answer.status == 400 and cause in answer.error.message


def tool_input(*pieces, is_cut=False):
    """What goes out. At no point may it trip the parser with which Anthropic's client reads it."""
    reader, sent = ToolInput(), ""
    for piece in pieces:
        if sent := sent + reader.feed(piece):
            jiter.from_json(sent.encode(), partial_mode=True)
    return sent + reader.finish(is_cut)


words = st.text('a"\\\n🦉 ', max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    value=st.dictionaries(words, values, max_size=3),
    indent=st.sampled_from([None, 1]),
    place=st.integers(0, 99),
    damage=st.none() | st.sampled_from(['"', "\\", ",", "}", "]", "{", ":", "x", "\n", "0", "\\ud83e", ""]),
)
def test_the_input_is_the_models_object_or_says_that_it_is_none(value, indent, place, damage):
    written = json.dumps(value, indent=indent, ensure_ascii=not indent)
    if damage is not None:
        place %= len(written)
        written = written[:place] + (damage and damage + written[place:])
    sent = tool_input(written, is_cut=True)
    assert sent == tool_input(*written, is_cut=True)
    try:
        is_valid = isinstance(jiter.from_json(written.encode()), dict)
    except ValueError:
        is_valid = False
    if is_valid:
        assert sent == written
    else:
        got = jiter.from_json(sent.encode())
        assert got.pop(INVALID_JSON) == written and set(got.values()) <= {None}


def test_arguments_go_out_as_they_come_and_none_at_all_are_an_empty_object():
    assert ToolInput().feed('{"a": [1, "so fa') == '{"a": [1, "so fa'
    assert tool_input("") == "{}"
    assert INVALID_JSON in json.loads(tool_input('{"a":' * 500))
