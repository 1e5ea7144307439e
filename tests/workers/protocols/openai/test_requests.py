"""What a request becomes on its way to the ranks, and which requests never get there."""

import base64
import io
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import fields
from PIL import Image

from tailrace.ipc.generation import Grammar, Thinking
from tailrace.workers.chat.conversation import Conversation
from tailrace.workers.protocols.openai.chat import ChatRequest
from tailrace.workers.protocols.openai.completions import CompletionRequest
from tests.rig import Rig
from tests.workers.protocols.cases import Watched
from tests.workers.protocols.openai.answers import CHAT, COMPLETIONS, HELLO, PARSERS, TOOLS, ask, body_for, saying
from tests.workers.text.vocabularies import SMOL, real

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHOWS_ALL = "{{ messages | tojson }}\n{{ tools | tojson }}\n{{ mood }}"


@pytest.fixture(scope="module")
def rig():
    return saying("yes", **PARSERS)


def started(route, settings=PARSERS, **fields):
    return Watched(**settings).started(route, body_for(route, **fields))


def rendered(template, **fields):
    return real(SMOL).decode(started(CHAT, {"chat_template": template}, **fields).token_ids)


def text_message(*parts):
    return [{"role": "user", "content": list(parts)}]


SHARED_FAULTS = [
    ({"stop_token_ids": [10**9]}, "stop_token_ids"), ({"stop_token_ids": [1.5]}, "stop_token_ids"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"), ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"prompt_token_ids": [True]}, "prompt_token_ids"), ({"bad_words_token_ids": [10**9]}, "bad word"),
    ({"bad_words": [" "]}, "bad_words"), ({"bad_words": ["x"] * 10**4}, "bad_words"),
    ({"n": 10**9}, "n must"), ({"n": 0}, "n must"), ({"n": 3, "best_of": 2}, "best_of"),
    ({"stop": ["x"] * 10**5}, "stop strings"), ({"stop": ""}, "stop string"),
    ({"max_tokens": -2}, "max_tokens"), ({"max_tokens": "many"}, "max_tokens"), ({"top_p": 7}, "top_p"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"), ({"output_formatter": "json:dumps"}, "formatter"),
    ({"truncation_side": "right"}, "truncation_side"), ({"logprob_token_ids": [5]}, "logprob_token_ids"),
    ({"use_beam_search": True}, "use_beam_search"), ({"suffix": "end"}, "suffix"),
    ({"chat_template": "{{ 1 }}"}, "--chat-template"), ({"guided_choice": []}, "choices"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one"),
    ({"response_format": {"type": "json_schema"}}, "json_schema.schema"), ({"response_format": {"type": "xml"}}, "xml"),
    ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
]  # fmt: skip
COMPLETION_FAULTS = [
    ({"prompt": ""}, "empty"), ({"prompt": []}, "empty"), ({"prompt": [[]]}, "empty"), ({"prompt": None}, "prompt"),
    ({"prompt": [-1]}, "token id -1"), ({"prompt": [10**9], "echo": True}, "token id"), ({"prompt": [1.5]}, "integers"),
    ({"prompt": ["a", 1]}, "integers"), ({"prompt": "word " * 9000}, "context"),
    ({"prompt": ["a"] * 10**4}, "choices"), ({"logprobs": 10**6}, "logprobs"),
]  # fmt: skip
CHAT_FAULTS = [
    ({"messages": []}, "messages"), ({"messages": [{"content": "a"}]}, "role"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": text_message({"type": "text"})}, "no text"), ({"messages": text_message({"type": "file"})}, "'file'"),
    ({"logprobs": True, "top_logprobs": 10**6}, "logprobs"), ({"top_logprobs": 2}, "needs logprobs"),
    ({"tools": [{"type": "function"}]}, "function"), ({"tool_choice": "required"}, "no tools"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "sing"}}}, "'sing'"),
    ({"chat_template_kwargs": {"messages": []}}, "may not set"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
]  # fmt: skip
FAULTS = [(CHAT, *fault) for fault in SHARED_FAULTS + CHAT_FAULTS]
FAULTS += [(COMPLETIONS, *fault) for fault in SHARED_FAULTS + COMPLETION_FAULTS]


@pytest.mark.parametrize(("route", "change", "cause"), FAULTS, ids=lambda value: ascii(value)[:40])
def test_bad_input_is_refused_with_its_cause_and_the_next_request_succeeds(rig, route, change, cause):
    answer = rig.ask(route, body_for(route, stream=True) | change)
    assert answer.status == 400
    assert cause in answer.error.message
    assert rig.ask(route, body_for(route)).status == 200


NAMES = sorted({field.name for schema in (ChatRequest, CompletionRequest, Conversation) for field in fields(schema)})
KEYS = ["type", "function", "name", "role", "content", "text", "json", "schema", "$ref", "parameters", "self", "5"]
anything = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 2**64, 0.5, "", "a", "user", "function", "required", "image_url"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, "/tokenize"])
@settings(derandomize=True, deadline=None, max_examples=250)
@given(change=st.dictionaries(st.sampled_from(NAMES), anything, min_size=1, max_size=2))
def test_no_value_of_any_field_is_a_server_error(rig, route, change):
    answer = rig.ask(route, body_for(route, max_tokens=2) | change)
    assert answer.error is None or answer.error.status in (400, 404), answer.error


def test_null_and_neutral_values_and_unknown_fields_are_accepted(rig):
    neutral = {"length_penalty": 1.0, "use_beam_search": False, "modalities": ["text"], "user": "ada", "store": False}
    assert rig.ask(CHAT, dict.fromkeys(NAMES) | neutral | {"messages": HELLO, "model": "default"}).status == 200


def test_a_model_that_the_operator_did_not_name_is_not_found(rig):
    assert rig.ask(CHAT, body_for(CHAT, model="gpt-4")).status == 404


@pytest.mark.parametrize("model", [SMOL, VISION])
def test_a_media_url_is_refused_and_never_fetched(model):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{mock.getsockname()[1]}/owl.png"}}
        answer = Rig(model=model).ask(CHAT, {"messages": text_message(image)})
        assert answer.status == 400
        assert ("no images" if model == SMOL else "data:") in answer.error.message
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_an_image_in_a_data_url_reaches_the_rank_in_its_place_among_the_text():
    Image.new("RGB", (64, 8), "green").save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    messages = text_message({"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}})
    new = started(CHAT, {"model": VISION}, messages=messages)
    [image] = new.images
    assert real(VISION).decode(new.token_ids[: image.positions[0]]).startswith("<|im_start|>User: See<fake_token")
    assert {real(VISION).piece(new.token_ids[position]) for position in image.positions} == {"<image>"}
    assert Rig(model=VISION).ask("/tokenize", {"messages": messages}).json()["tokens"] == new.token_ids.tolist()


def test_sampling_fields_reach_the_rank():
    new = started(
        CHAT, max_completion_tokens=7, top_k=-1, logit_bias={"5": -2}, bad_words=["owl"], bad_words_token_ids=[9],
        prompt_token_ids=[4, 5, 6], truncate_prompt_tokens=2,
    )  # fmt: skip
    assert (new.sampling.max_tokens, new.sampling.top_k, new.sampling.logit_bias) == (7, 0, {5: -2})
    assert new.sampling.banned == [[9], real(SMOL).encode("owl"), real(SMOL).encode(" owl")]
    assert new.token_ids.tolist() == [5, 6]


def test_completions_default_to_sixteen_tokens_and_null_lifts_that():
    rig = saying("la " * 30)
    bodies = [{"prompt": "Sing"}, {"prompt": "Sing", "max_tokens": None}]
    assert [rig.ask(COMPLETIONS, body).json()["usage"]["completion_tokens"] for body in bodies] == [16, 32]


@pytest.mark.parametrize(
    ("change", "grammar"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object", "value": {}}}, Grammar("json_schema", "{}")),
        ({"response_format": {"type": "regex", "value": "a+"}}, Grammar("regex", "a+")),
        ({"response_format": {"type": "json_object"}}, Grammar("json_schema", '{"type":"object"}')),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, Grammar("json_schema", "{}")),
        ({"guided_json": '{"type": "null"}'}, Grammar("json_schema", '{"type": "null"}')),
        ({"guided_choice": ["a", "b"]}, Grammar("choice", '["a","b"]')),
        ({"guided_grammar": 'start: "a"'}, Grammar("grammar", 'start: "a"')),
        ({"structured_outputs": {"regex": "a+"}}, Grammar("regex", "a+")),
    ],
)
def test_each_way_to_ask_for_structured_output(change, grammar):
    assert started(COMPLETIONS, **change).sampling.grammar == grammar


def test_the_ranks_learn_of_thinking_only_when_they_must_act_on_it():
    assert started(CHAT).sampling.thinking is None
    assert started(CHAT, guided_regex="a").sampling.thinking == Thinking("<think>", "</think>", False)
    opened = started(CHAT, {"chat_template": "{{ 'Hi' }}<think>\n"}, reasoning_max_tokens=5)
    assert opened.sampling.thinking == Thinking("<think>", "</think>", True, 5)
    assert "--reasoning-parser" in saying("yes").ask(CHAT, body_for(CHAT, reasoning_max_tokens=5)).error.message


def test_a_named_call_needs_no_parser_but_an_optional_one_does():
    rig = saying('{"name": "weed", "arguments": {"bed": "a"}}')
    [choice], _ = ask(rig, CHAT, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weed"}})
    assert (choice["text"], choice["calls"], choice["finish_reason"]) == ("", [["weed", '{"bed": "a"}']], "tool_calls")
    assert "--tool-call-parser" in rig.ask(CHAT, body_for(CHAT, tools=TOOLS)).error.message
    assert rig.ask(CHAT, body_for(CHAT, tools=TOOLS, messages=[{"role": "tool", "content": "done"}])).status == 200


@pytest.mark.parametrize("wrong", [{"tool_call_parser": "hermez"}, {"enable_auto_tool_choice": True}])
def test_parser_settings_that_cannot_be_honoured_fail_at_start_up(wrong):
    with pytest.raises(ValueError, match="parser"):
        Rig(**wrong)


def test_history_reaches_the_template_in_the_form_that_templates_expect():
    calls = [
        {"id": "call_0123456789", "function": {"name": "water", "arguments": text}} for text in ('{"a": 1}', '{"a')
    ]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
        {"role": "assistant", "content": None, "reasoning": "Dry.", "tool_calls": calls},
        {"role": "tool", "content": "done", "tool_call_id": "call_0123456789"},
    ]
    text = rendered(SHOWS_ALL, messages=messages, tools=TOOLS, chat_template_kwargs={"mood": "calm"})
    chat, tools, mood = text.split("\n")
    system, assistant, result = json.loads(chat)
    assert (system, result) == ({"role": "system", "content": "Be\nbrief"}, messages[2])
    assert (assistant["content"], assistant["reasoning_content"], assistant["reasoning"]) == ("", "Dry.", "Dry.")
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == [{"a": 1}, '{"a']
    assert (tools, mood) == (json.dumps(TOOLS), "calm")


def test_a_template_that_reads_only_parts_is_given_parts():
    assert rendered("{% for part in messages[0].content %}{{ part.text }}{% endfor %}!") == "Hello!"


def test_the_final_message_can_be_continued_or_the_template_left_out():
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    assert rendered(None, messages=messages, continue_final_message=True).endswith("assistant\nGood")
    assert rendered(None, messages=messages, disable_chat_template=True) == "HelloGood"
    [choice], _ = ask(saying(" day"), CHAT, messages=messages, continue_final_message=True, echo=True)
    assert choice["text"] == "Good day"
