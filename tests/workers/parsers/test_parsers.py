"""The calls that are JSON objects, the reasoning, and the choice of a parser by name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.plugins.parser import Content, Parser, ToolArguments
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.dialects.table import BARE_CALLS
from tests.workers.parsers.reading import cut, named, parse, parse_both_ways, quick, readers

CALL = '{"name": "water", "arguments": {"bed": 1}}'
WATER = ("water", '{"bed": 1}')
HERMES, LLAMA, MISTRAL = map(named, ("hermes", "llama3_json", "mistral"))


def as_object(call, key="arguments"):
    return f'{{"name": "{call[0]}", "{key}": {call[1]}}}'


WRITERS = {
    "hermes": (HERMES, lambda calls: "\n".join(f"<tool_call>\n{as_object(c)}\n</tool_call>" for c in calls)),
    "name last": (
        HERMES,
        lambda calls: "".join(f'<tool_call>{{"arguments":{a},"name":"{n}"}}</tool_call>' for n, a in calls),
    ),
    "llama": (LLAMA, lambda calls: "; ".join(as_object(c, "parameters") for c in calls)),
    "llama with tag": (LLAMA, lambda calls: "<|python_tag|>" + "\n".join(map(as_object, calls))),
    "mistral": (MISTRAL, lambda calls: f"[TOOL_CALLS] [{', '.join(map(as_object, calls))}]"),
    "new mistral": (MISTRAL, lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{a}" for n, a in calls)),
    "forced": (BARE_CALLS, lambda calls: f"[{','.join(map(as_object, calls))}]"),
}
awkward = st.lists(st.sampled_from([*'"\\{}[]<,é🦉\n', "</tool_call>", "[TOOL_CALLS]", "name"]), max_size=4).map(
    "".join
)
values = st.recursive(
    st.none() | st.integers() | awkward,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward, inner, max_size=2),
    max_leaves=3,
)
arguments = st.builds(
    json.dumps,
    st.dictionaries(awkward, values, max_size=2),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1]),
)
call_lists = st.lists(st.tuples(st.sampled_from(["water", "rest"]), arguments), min_size=1, max_size=3)


@pytest.mark.parametrize("style", WRITERS)
@settings(quick, max_examples=40)
@given(calls=call_lists, data=st.data())
def test_calls_come_out_as_written_wherever_the_text_is_cut(style, calls, data):
    parser, write = WRITERS[style]
    text = "<think>Dry.</think>\n\n" + write(calls)
    assert parse(parser, cut(text, data), "think") == ("", "Dry.", calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Use <tool> now.<tool_call>{CALL}</tool_call> Done.", "Use <tool> now. Done.", [WATER]),
        (f"\n<tool_call>{CALL}</tool_call>\n", "", [WATER]),
        (f"<tool_call>{CALL}", "", [WATER]),
        (f"<tool_call>{CALL}\n</tool_", "", [WATER]),
        (f"<tool_call>{CALL}<tool_call>{CALL}", "", [WATER, WATER]),
        ('<tool_call>{"name": "rest"}</tool_call>', "", [("rest", "{}")]),
        ('<tool_call>{"name": "rest", "arguments": null}</tool_call>', "", [("rest", "{}")]),
        ('<tool_call>{"name": "water", "arguments": "{\\"bed\\": 1}"}</tool_call>', "", [WATER]),
        ('<tool_call>{"why": [1], "name": "water", "arguments": {"bed": 1}, "id": 7}</tool_call>', "", [WATER]),
        ('<tool_call>{"name": "water", "arguments": {"bed": "no', "", [("water", '{"bed": "no')]),
        ('<tool_call>{"name": "water", "arguments": {"bed": [1}</tool_call>Hm', "Hm", [("water", '{"bed": [1}')]),
        ('<tool_call>{"name": "water", "arguments": {"bed": "a\n\tb"}}', "", [("water", r'{"bed": "a\n\tb"}')]),
        (f"<tool_call>oops</tool_call><tool_call>{CALL}</tool_call>", "<tool_call>oops</tool_call>", [WATER]),
        (f"<tool_call>{CALL} oops</tool_call>", " oops</tool_call>", [WATER]),
    ],
)
def test_hermes_calls_among_text_cut_short_or_loosely_written(text, content, calls):
    assert parse_both_ways(HERMES, text) == (content, "", calls)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (HERMES, "  \n"),
        (HERMES, "Pass me that <tool"),
        (HERMES, '<tool_call>{"name": "wat'),
        (HERMES, "<tool_call>{'name': 'water'}</tool_call>"),
        (HERMES, '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud83e", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "water", "bed": 1}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": ' + "[" * 5000),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"answer": 42}'),
        (LLAMA, 'Say {"a": [{"b": 1}]} or <function=sing>{}</function>'),
        (named("pythonic"), "[1, 2], [a link](there), [sing(loudly=True)] and rows[water(2)]"),
        (named("glm47"), "<tool_call>no such thing</tool_call>"),
        (named("qwen3_coder"), "Use <tool_call> or <function=sing></function>"),
        (MISTRAL, "[TOOL_CALLS] sorry, no"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_what_is_no_call_stays_content(parser, text):
    assert parse_both_ways(parser, text) == (text, "", [])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"One moment.\n{CALL} Done.", "One moment.\n Done."),
        (f'{{"type": "function", "function": {CALL}}}', ""),
        (f"<|python_start|>{CALL}<|python_end|>", ""),
        ('<function=water>{"bed": 1}</function>', ""),
    ],
)
def test_llama_writes_a_call_in_several_ways(text, content):
    assert parse_both_ways(LLAMA, text) == (content, "", [WATER])


def test_long_arguments_go_out_as_they_come_and_are_not_kept():
    parser = readers(HERMES)[0]()
    parser.feed('<tool_call>{"name": "water", "arguments": {"note": "')
    assert all(parser.feed("la la") == [ToolArguments("la la")] for _ in range(5000))
    assert len(parser.text) + len(parser.held) < 10


def test_a_json_answer_is_not_held_back_by_the_llama_parser():
    assert readers(LLAMA)[0]().feed('{"answer": "forty') == [Content('{"answer": '), Content('"forty')]


def test_calls_past_the_limit_are_dropped():
    assert parse_both_ways(HERMES, f"<tool_call>{CALL}</tool_call>" * 3, max_calls=1) == ("", "", [WATER])


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\na<b </thin</think>\n\n Yes", "a<b </thin", " Yes"),
        ("", "\n<think></think>Yes <think>x</think>", "", "Yes <think>x</think>"),
        ("", "<think>Dry</think", "Dry</think", ""),
        ("", " <thin", "", " <thin"),
        ("", "</think>\nYes", "", "Yes"),
        ("", "Yes</think>", "", "Yes</think>"),
        ("assistant\n<think>\n", "Dry</think>Yes", "Dry", "Yes"),
        ("assistant\n<think>\n", "<think>Dry</think>Yes", "Dry", "Yes"),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("What is <think> for?\nassistant\n", "Notes", "", "Notes"),
    ],
)
def test_reasoning(prompt, text, reasoning, content):
    assert parse_both_ways(None, text, "think", prompt=prompt) == (content, reasoning, [])


def test_call_markup_inside_reasoning_is_reasoning():
    thought = f"<tool_call>{CALL}</tool_call>"
    assert parse_both_ways(HERMES, f"<think>{thought}</think>No", "think") == ("No", thought, [])


def test_a_call_ends_reasoning_whose_closing_tag_was_forgotten():
    call = f"<tool_call>{CALL}</tool_call>"
    assert parse_both_ways(HERMES, f"<think>Dry.{call}\n", "think") == ("", "Dry.", [WATER])
    for text, finish_reason in (f"{call} or not", "stop"), (call, "length"):
        assert parse_both_ways(HERMES, f"<think>{text}", "think", finish_reason=finish_reason) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("mistral", "[/INST]", "[THINK]Dry[/THINK]Yes"),
        ("gemma4", "<|turn>model\n", "<|channel>thought\nDry<channel|>Yes"),
        ("gemma4", "<tool_response|><|channel>thought\n", "Dry<channel|>Yes"),
        ("minimax_m3", "]~b]ai\n", "<mm:think>Dry</mm:think>Yes"),
    ],
)
def test_other_tags_of_reasoning(name, prompt, text):
    assert parse_both_ways(None, text, name, prompt=prompt) == ("Yes", "Dry", [])


def test_a_plugin_is_picked_by_name_and_kind():
    class Mine(Parser):
        name, kind = "my-tools", "tool"

    assert choose_dialect("tool", "my-tools", None, [Mine]).reader is Mine
    with pytest.raises(ValueError, match=r"no reasoning parser named 'my-tools'; choose from .*think"):
        choose_dialect("reasoning", "my-tools", None, [Mine])
