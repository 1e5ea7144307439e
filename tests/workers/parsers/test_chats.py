"""What a dialect decides, seen through the chat route with a tokenizer whose tags are special tokens."""

import json
from functools import cache
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from tokenizers import Tokenizer

from tailrace.ipc.generation import Thinking
from tailrace.plugins.parser import Content, Parser
from tailrace.workers.parsers.dialects.table import DIALECTS
from tailrace.workers.protocols.grpc.request import read_request
from tests.rig import Rig
from tests.workers.parsers.reading import CALLING, as_json, every_dialect, named
from tests.workers.parsers.test_table import reasoning_of, turn
from tests.workers.protocols.openai.answers import CHAT, HELLO, PARSERS, TOOLS, ask, body_for, saying
from tests.workers.protocols.openai.test_requests import started
from tests.workers.text.vocabularies import SMOL, folder_of

CALL = ("water", {"bed": "7 🦉"})
AS_JSON = {"response_format": {"type": "json_object"}}


@cache
def model_with_tags():
    """Its folder lasts as long as the object does."""
    folder, source = TemporaryDirectory(), Path(folder_of(SMOL))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tags = {tag for each in CALLING for tag in (*each.markers("tool"), *reasoning_of(each).markers("reasoning"))}
    tokenizer.add_special_tokens(sorted(tag for tag in tags if "DSML｜" not in tag[:-5]))
    tokenizer.save(f"{folder.name}/tokenizer.json")
    copy(source / "tokenizer_config.json", folder.name)
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": tokenizer.get_vocab_size()}
    Path(folder.name, "config.json").write_text(json.dumps(config))
    return folder, tokenizer


def speaking(dialect, *sizes):
    folder, tokenizer = model_with_tags()
    ids = tokenizer.encode(turn(dialect, dialect.calls[0], [CALL])).ids
    trace = [[ids[start : start + size] for start in range(0, len(ids), size)] for size in sizes]
    parsers = {"tool_call_parser": dialect.names[0], "reasoning_parser": reasoning_of(dialect).names[0]}
    return Rig(trace, model=folder.name, **parsers)


@every_dialect
def test_steps_are_invisible_streamed_or_whole(dialect):
    rig = speaking(dialect, 1, 3, 999)
    first, *others = (ask(rig, CHAT, tools=TOOLS, seed=seed) for seed in range(3))
    [choice], _ = first
    assert (choice["reasoning"], choice["text"], choice["finish_reason"]) == ("Dry <b>eds.", "Watering.", "tool_calls")
    assert as_json(choice["calls"]) == as_json([CALL]) and others == [first, first]
    assert ask(rig, CHAT, tools=TOOLS, tool_choice="required")[0][0]["calls"] == choice["calls"]


def test_harmony_is_read_without_tools_too():
    [choice], _ = ask(speaking(named("openai"), 1), CHAT)
    assert (choice["reasoning"], choice["text"], choice["calls"]) == ("Dry <b>eds.", "Watering.", [])


def test_kimis_ids_count_the_calls_of_the_whole_conversation():
    earlier = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weed"}}]}
    body = body_for(CHAT, tools=TOOLS, messages=[*HELLO, earlier, {"role": "tool", "content": "done"}])
    [call] = speaking(named("kimi_k2"), 1).ask(CHAT, body).json()["choices"][0]["message"]["tool_calls"]
    assert call["id"] == "functions.water:1"


def test_a_thought_that_the_client_has_begun_goes_on():
    def continuing(text):
        return {"messages": [*HELLO, {"role": "assistant", "content": text}], "continue_final_message": True}

    [choice], _ = ask(saying(" is dry.</think>Water.", **PARSERS), CHAT, **continuing("<think>\nIt"))
    assert (choice["reasoning"], choice["text"]) == (" is dry.", "Water.")
    assert started(CHAT, **AS_JSON, **continuing("<think>\nIt")).sampling.thinking.is_open
    assert started(CHAT, **AS_JSON, **continuing("<think>Dry.</think>So")).sampling.thinking is None


def test_which_requests_have_their_calls_in_a_grammar():
    def grammar(**fields):
        return getattr(started(CHAT, tools=TOOLS, **fields).sampling.grammar, "text", "")

    assert grammar() == "" and "tool_call" not in grammar(tool_choice="none", **AS_JSON)
    assert "<tool_call>" in grammar(**AS_JSON) and grammar(**AS_JSON) != grammar(tool_choice="required")
    assert grammar(tool_choice="required", **AS_JSON) == grammar(tool_choice="required")
    assert "water" not in grammar(tool_choice={"type": "function", "function": {"name": "weed"}})


def test_allowed_tools_narrow_the_choice():
    def allowing(name):
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    grammar = started(CHAT, **allowing("weed")).sampling.grammar
    assert grammar == started(CHAT, tools=TOOLS[1:], tool_choice="required").sampling.grammar
    assert "'sing'" in saying("", **PARSERS).ask(CHAT, body_for(CHAT, **allowing("sing"))).error.message


def test_harmonys_answer_is_held_to_its_format_inside_the_final_channel():
    settings = {
        "reasoning_parser": None,
        "tool_call_parser": "openai",
        "chat_template": "{{ '<|end|><|start|>assistant' }}",
    }
    sampling = started(CHAT, settings, **AS_JSON).sampling
    assert sampling.thinking == Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", False)
    assert "<|channel|>final<|message|>" in sampling.grammar.text


class Mine(Parser):
    name, kind = "mine", "tool"

    def feed(self, text):
        return [Content(text)]


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, AS_JSON])
def test_a_users_dialect_cannot_be_forced_so_its_model_writes_bare_json(fields):
    rig = saying('[{"name": "weed", "arguments": {}}]', plugins=[Mine], tool_call_parser="mine")
    assert ask(rig, CHAT, tools=TOOLS, **fields)[0][0]["calls"] == [["weed", "{}"]]


@pytest.mark.parametrize("from_first_token", [False, True])
def test_over_grpc_a_grammar_waits_for_the_reasoning_unless_the_gateway_has_allowed_for_that(from_first_token):
    params = pb.SamplingParams(regex="a", grammar_from_first_token=from_first_token)
    call = SimpleNamespace(
        key="k", body={"protobuf": pb.GenerateRequest(text="Hi<think>\n", sampling_params=params).SerializeToString()}
    )
    [worker] = Rig(**PARSERS).workers.values()
    thinking = read_request(call, worker._context).sampling.thinking
    assert thinking == (None if from_first_token else Thinking("<think>", "</think>", True))


def test_the_manual_lists_every_name():
    page = (Path(__file__).parents[3] / "docs/tool-calls.md").read_text()
    assert [name for dialect in DIALECTS for name in dialect.names if f"`{name}`" not in page] == []
