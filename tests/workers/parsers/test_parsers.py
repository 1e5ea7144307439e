import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.plugins.parser import Content, Parser, ToolArguments
from tailrace.workers.parsers.chain import ParserChain, Parsing, parse_text
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.dialects.hermes import HermesParser
from tailrace.workers.parsers.dialects.llama import LlamaParser
from tailrace.workers.parsers.dialects.mistral import MistralParser
from tailrace.workers.parsers.dialects.think import ThinkParser
from tailrace.workers.parsers.forced_calls import ForcedCallParser

quick = settings(derandomize=True, deadline=None, max_examples=120)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("water", "rest")]
CALL = '{"name": "water", "arguments": {"bed": 1}}'
WATER = ("water", '{"bed": 1}')


def parse(parsers, pieces, prompt="", max_calls=None):
    chain = ParserChain(Parsing(parsers, prompt, TOOLS, max_calls), "request/0")
    content, reasoning, calls, ids = "", "", [], set()
    for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
        text, thought, deltas = parse_text(chain.parse, piece, is_last)
        content, reasoning = content + text, reasoning + thought
        for delta in deltas:
            if delta.name is not None:
                calls.append((delta.name, ""))
                ids.add(delta.id)
            assert delta.index == len(calls) - 1 == len(ids) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
    return content, reasoning, calls


def parse_both_ways(parsers, text, **options):
    whole = parse(parsers, [text], **options)
    assert parse(parsers, text, **options) == whole
    return whole


def cut(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def as_object(call, key="arguments"):
    return f'{{"name": "{call[0]}", "{key}": {call[1]}}}'


WRITERS = {
    "hermes": (HermesParser, lambda calls: "\n".join(f"<tool_call>\n{as_object(c)}\n</tool_call>" for c in calls)),
    "name last": (
        HermesParser,
        lambda calls: "".join(f'<tool_call>{{"arguments":{a},"name":"{n}"}}</tool_call>' for n, a in calls),
    ),
    "llama": (LlamaParser, lambda calls: "; ".join(as_object(c, "parameters") for c in calls)),
    "llama with tag": (LlamaParser, lambda calls: "<|python_tag|>" + "\n".join(map(as_object, calls))),
    "mistral": (MistralParser, lambda calls: f"[TOOL_CALLS] [{', '.join(map(as_object, calls))}]"),
    "new mistral": (MistralParser, lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{a}" for n, a in calls)),
    "forced": (ForcedCallParser, lambda calls: f"[{','.join(map(as_object, calls))}]"),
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
    assert parse([ThinkParser, parser], cut(text, data)) == ("", "Dry.", calls)


FRAGMENTS = [
    *'{}[]",:;\\< \n', "<tool_call>", "</tool_call>", "<tool", "<think>", "</think>", "</th", "[TOOL_CALLS]", "[ARGS]",
    "[CALL_ID]", "<|python_tag|>", '{"name": "water"', ', "arguments": ', '{"arguments":', '"name":', "null", "§", CALL,
]  # fmt: skip


@pytest.mark.parametrize("parser", [HermesParser, LlamaParser, MistralParser, ForcedCallParser, ThinkParser])
@settings(quick, max_examples=300)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=14), opening=st.booleans())
def test_any_text_parses_the_same_in_pieces_and_loses_nothing(parser, fragments, opening):
    text = "".join([*parser.markers[:opening], *fragments])
    content, reasoning, calls = parse_both_ways([parser], text)
    if not calls and parser is not ThinkParser:
        assert content == text
    assert (content + reasoning + "".join(map("".join, calls))).count("§") == text.count("§")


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
        (f"<tool_call>oops</tool_call><tool_call>{CALL}</tool_call>", "<tool_call>oops</tool_call>", [WATER]),
        (f"<tool_call>{CALL} oops</tool_call>", " oops</tool_call>", [WATER]),
    ],
)
def test_hermes_calls_among_text_cut_short_or_loosely_written(text, content, calls):
    assert parse_both_ways([HermesParser], text) == (content, "", calls)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (HermesParser, "  \n"),
        (HermesParser, "Pass me that <tool"),
        (HermesParser, '<tool_call>{"name": "wat'),
        (HermesParser, "<tool_call>{'name': 'water'}</tool_call>"),
        (HermesParser, '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        (HermesParser, '<tool_call>{"name": "\\ud83e", "arguments": {}}</tool_call>'),
        (HermesParser, '<tool_call>{"name": "water", "bed": 1}</tool_call>'),
        (HermesParser, '<tool_call>{"arguments": ' + "[" * 5000),
        (LlamaParser, '{"name": "Ada", "parameters": {}}'),
        (LlamaParser, '{"answer": 42}'),
        (LlamaParser, f"For example {CALL}"),
        (MistralParser, "[TOOL_CALLS] sorry, no"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_what_is_no_call_stays_content(parser, text):
    assert parse_both_ways([parser], text) == (text, "", [])


def test_long_arguments_go_out_as_they_come_and_are_not_kept():
    parser = HermesParser()
    parser.feed('<tool_call>{"name": "water", "arguments": {"note": "')
    assert all(parser.feed("la la") == [ToolArguments("la la")] for _ in range(5000))
    assert len(parser.text) + len(parser.held) < 10


def test_a_json_answer_is_not_held_back_by_the_llama_parser():
    assert LlamaParser().feed('{"answer": "forty') == [Content('{"answer": '), Content('"forty')]


def test_calls_past_the_limit_are_dropped():
    assert parse_both_ways([HermesParser], f"<tool_call>{CALL}</tool_call>" * 3, max_calls=1) == ("", "", [WATER])


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\na<b </thin</think>\n\n Yes", "a<b </thin", " Yes"),
        ("", "\n<think></think>Yes <think>x</think>", "", "Yes <think>x</think>"),
        ("", "<think>Dry</think", "Dry</think", ""),
        ("", " <thin", "", " <thin"),
        ("", "Yes</think>", "", "Yes</think>"),
        ("assistant\n<think>\n", "Dry</think>Yes", "Dry", "Yes"),
        ("assistant\n<think>\n", "<think>Dry</think>Yes", "Dry", "Yes"),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("What is <think> for?\nassistant\n", "Notes", "", "Notes"),
    ],
)
def test_reasoning(prompt, text, reasoning, content):
    assert parse_both_ways([ThinkParser], text, prompt=prompt) == (content, reasoning, [])


def test_call_markup_inside_reasoning_is_reasoning():
    thought = f"<tool_call>{CALL}</tool_call>"
    assert parse_both_ways([ThinkParser, HermesParser], f"<think>{thought}</think>No") == ("No", thought, [])


@pytest.mark.parametrize(
    ("kind", "name", "template", "parser"),
    [
        ("tool", None, "Put calls within <tool_call></tool_call>", HermesParser),
        ("tool", None, "<tool_call><function=name>", None),
        ("tool", None, "{{ '[TOOL_CALLS] [' }}", MistralParser),
        ("tool", None, 'Environment: ipython {"name": function name, "parameters": ...}', LlamaParser),
        ("tool", None, None, None),
        ("tool", "none", "<tool_call>", None),
        ("tool", "llama3_json", "<tool_call>", LlamaParser),
        ("reasoning", None, "content.split('</think>')", ThinkParser),
        ("reasoning", "deepseek-r1", None, ThinkParser),
    ],
)
def test_the_name_or_else_the_template_picks_the_parser(kind, name, template, parser):
    assert getattr(choose_dialect(kind, name, template), "reader", None) is parser


def test_a_plugin_is_picked_by_name_and_kind():
    class Mine(Parser):
        name, kind = "my-tools", "tool"

    assert choose_dialect("tool", "my-tools", None, [Mine]).reader is Mine
    with pytest.raises(ValueError, match=r"no reasoning parser named 'my-tools'; choose from .*think"):
        choose_dialect("reasoning", "my-tools", None, [Mine])
