"""The answer is the same streamed or whole, and however its tokens fall into steps."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import Rig
from tests.workers.protocols.openai.answers import CHAT, COMPLETIONS, PARSERS, TOOLS, ask, body_for, saying
from tests.workers.text.vocabularies import SMOL, real

CASES = [json.loads(line) for line in Path(__file__).with_name("openai_stream_cases.jsonl").read_bytes().splitlines()]
CALL = '<tool_call>{"name": "water", "arguments": {"bed": "north"}}</tool_call>'
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_awkward_stream(case):
    tokens, route = case["tokens"], CHAT if case["endpoint"] == "chat" else COMPLETIONS
    trace = [[tokens[at : at + size] for at in range(0, len(tokens), size)] for size in (1, 3, len(tokens))]
    rig = Rig(trace, model=case["tokenizer"], **PARSERS)
    for seed in range(len(trace)):
        [got], usage = ask(rig, route, **case["request"], seed=seed)
        got |= usage | {"tool_calls": [{"name": name, "arguments": json.loads(text)} for name, text in got["calls"]]}
        if case["kind"] in ("tools", "reasoning"):
            got |= {name: got[name].strip() for name in ("text", "reasoning")}
        expected = {"reasoning": "", "tool_calls": [], "stop_reason": None, **case["expect"]}
        assert {name: got[name] for name in expected} == expected


FRAGMENTS = [
    " owl",
    "🦉",
    "\n",
    "END",
    "<think>",
    "</think>",
    CALL,
    CALL[:45],
    "<tool_call>",
    "<file_sep>",
    "<|im_end|>",
]


@both_routes
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join),
    cuts=st.sets(st.integers(1, 60)),
    fields=st.fixed_dictionaries(
        {"max_tokens": st.integers(3, 80)},
        optional={
            "stop": st.lists(st.sampled_from(["END", "l\n", "rth", "🦉 o"]), max_size=2),
            "min_tokens": st.just(3),
            "include_stop_str_in_output": st.booleans(),
            "skip_special_tokens": st.booleans(),
            "ignore_eos": st.booleans(),
        },
    ),
)
def test_steps_are_invisible(route, text, cuts, fields):
    ids = real(SMOL).encode(text)
    edges = [0, *sorted(cut for cut in cuts if cut < len(ids)), len(ids)]
    rig = Rig([[[each] for each in ids], [ids[start:end] for start, end in pairwise(edges)]], **PARSERS)
    fields |= {"tools": TOOLS} if route == CHAT else {}
    [plain], usage = ask(rig, route, **fields, seed=1)

    fields |= {"return_token_ids": True, "logprobs": True if route == CHAT else 1}
    [choice], _ = answer = ask(rig, route, **fields, seed=0)
    assert ask(rig, route, **fields, seed=1) == answer
    assert plain | {name: choice[name] for name in ("token_ids", "logprobs")} == choice
    entries = choice["logprobs"]["content" if route == CHAT else "tokens"]
    assert len(entries) == len(choice["token_ids"]) == usage["completion_tokens"]
    assert choice["token_ids"][: len(ids)] == ids[: len(entries)]


def test_each_choice_has_its_own_decoder_parsers_and_end():
    rig = saying("<think>🦉 a</think>b END c", f"🌱{CALL}", "🐌" * 20, **PARSERS)
    choices, usage = ask(rig, CHAT, n=3, tools=TOOLS, stop="END", max_tokens=42, return_token_ids=True)
    assert [(c["reasoning"], c["text"], c["calls"], c["finish_reason"]) for c in choices] == [
        ("🦉 a", "b ", [], "stop"),
        ("", "🌱", [["water", '{"bed": "north"}']], "tool_calls"),
        ("", "🐌" * 14, [], "length"),
    ]
    assert usage["completion_tokens"] == sum(len(choice["token_ids"]) for choice in choices)


def test_a_call_cut_inside_its_arguments_finishes_with_length():
    [choice], _ = ask(
        saying(CALL, **PARSERS),
        CHAT,
        tools=TOOLS,
        max_tokens=len(real(SMOL).encode(CALL.partition("north")[0] + "north")),
    )
    assert (choice["calls"], choice["finish_reason"]) == ([["water", '{"bed": "north']], "length")


def test_a_malformed_call_is_content():
    text = "<tool_call>{'name': water}</tool_call>"
    [choice], _ = ask(saying(text, **PARSERS), CHAT, tools=TOOLS)
    assert (choice["text"], choice["calls"], choice["finish_reason"]) == (text, [], "stop")


def test_streamed_calls_have_indexes_distinct_ids_one_name_and_arguments_as_they_come():
    rig = saying(CALL + CALL.replace("north", "la " * 50), **PARSERS)
    chunks = rig.ask(CHAT, body_for(CHAT, tools=TOOLS, stream=True, n=2)).events()[:-1]
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    openings = [call for call in deltas if "name" in call["function"]]
    assert sorted(call["index"] for call in openings) == [0, 0, 1, 1]
    assert len({call["id"] for call in deltas if "id" in call}) == 4
    assert max(len(call["function"]["arguments"]) for call in deltas) < 10


def test_without_parallel_calls_only_the_first_is_returned():
    [choice], _ = ask(saying(CALL * 2, **PARSERS), CHAT, tools=TOOLS, parallel_tool_calls=False)
    assert (choice["text"], len(choice["calls"])) == ("", 1)


@both_routes
def test_usage_comes_once_last_and_only_when_asked_for(route):
    rig, body = saying("one two"), body_for(route, n=2, stream=True)
    assert not any("usage" in chunk for chunk in rig.ask(route, body).events()[:-1])
    *chunks, last, _ = rig.ask(route, body | {"stream_options": {"include_usage": True}}).events()
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    single = rig.ask(route, body_for(route)).json()["usage"]
    assert last["choices"] == []
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (single["prompt_tokens"], 6)


def test_continuous_usage_counts_up():
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = saying("one two").ask(CHAT, body_for(CHAT, stream=True, stream_options=options)).events()[:-1]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3]


def test_a_stream_that_moves_to_another_worker_keeps_its_bytes():
    def stream(kills_after):
        rig = saying(f"<think>🦉</think>{CALL}{CALL}", **PARSERS)
        answer = rig.submit(CHAT, body_for(CHAT, tools=TOOLS, stream=True))
        if kills_after:
            rig.run_until(lambda: len(answer.chunks) >= kills_after)
            rig.kill_worker(next(iter(rig.workers)))
            rig.add_worker()
        rig.settle()
        chunks = answer.events()[:-1]
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
        calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
        return [chunk["choices"][0]["delta"].keys() for chunk in chunks], [call["function"] for call in calls]

    assert stream(kills_after=5) == stream(kills_after=None)
