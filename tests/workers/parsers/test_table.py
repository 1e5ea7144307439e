"""What holds for every row of the table, and above all that steps are invisible. A new row is tested by being there."""

import json
import random
import re
from itertools import pairwise

import pytest

from tailrace.plugins.parser import ToolArguments
from tailrace.workers.parsers.dialects.table import DIALECTS
from tests.workers.parsers.reading import (
    as_json,
    every_dialect,
    every_syntax,
    named,
    parse,
    readers,
    runs_of,
    tools_with,
)

AWKWARD = [
    *"\"'\\{}[]()<>,:= \n\t\x01é🦉",
    "null",
    "True",
    "12",
    "</param",
    "<tool_call",
    "<|",
    "\\n",
    "\\u00e9",
    "word",
]
TEXT = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {
        "note": TEXT,
        "litres": {"type": "number"},
        "hours": {"type": ["integer", "null"]},
        "gently": {"type": "boolean"},
        "beds": {"type": "array", "items": TEXT},
        "hose": {"$ref": "#/$defs/Hose"},
    },
    "$defs": {"Hose": {"properties": {"name": TEXT, "metres": {"type": "array", "items": {"type": "integer"}}}}},
}
TOOLS = tools_with(water=SCHEMA, **{"shed.lock-up": None})


def some_text(chance):
    return "".join(chance.choices(AWKWARD, k=chance.randrange(6)))


def some_calls(chance, syntax):
    def call():
        arguments = {
            "note": some_text(chance),
            "litres": chance.choice([-2.5, 0, 1e-7]),
            "hours": chance.choice([None, 3]),
            "gently": chance.random() < 0.5,
            "beds": [some_text(chance) for _ in range(chance.randrange(3))],
            "hose": {"name": some_text(chance), "metres": [1, 20]},
        }
        given = dict(chance.sample(list(arguments.items()), chance.randrange(len(arguments) + 1)))
        return ("water", given) if given else ("shed.lock-up", {})

    return [call() for _ in range(1 if syntax.separator is None else chance.randint(1, 3))]


def splits(text, chance):
    cuts = [0, *sorted(chance.sample(range(len(text) + 1), min(len(text), 9))), len(text)]
    return [text], list(text), [text[start:end] for start, end in pairwise(cuts)]


def reasoning_of(dialect):
    return dialect if dialect.thought else named("think", "reasoning")


def turn(dialect, syntax, calls):
    thought = reasoning_of(dialect).thought
    said = f"{thought.before_answer}Watering.{thought.closing if thought.before_answer else ''}"
    return f"{thought.opening}Dry <b>eds.{thought.closing}{said}{syntax.write(calls)}"


@every_syntax
def test_what_is_written_is_read_back_wherever_the_text_is_cut(dialect, syntax):
    chance = random.Random(0)
    for _ in range(25):
        calls = some_calls(chance, syntax)
        for pieces in splits(turn(dialect, syntax, calls), chance):
            content, reasoning, read = parse(dialect, pieces, reasoning_of(dialect), tools=TOOLS)
            assert (content, reasoning, as_json(read)) == ("Watering.", "Dry <b>eds.", as_json(calls))


@every_dialect
def test_broken_output_parses_the_same_wherever_it_is_cut(dialect):
    chance = random.Random(0)
    for _ in range(150):
        syntax = chance.choice(dialect.calls)
        pieces = re.findall(r"<[^<>]*>|\w+|.", turn(dialect, syntax, some_calls(chance, syntax)), re.DOTALL)
        for _ in range(chance.randint(0, 4)):
            place = chance.randrange(len(pieces))
            pieces[place : place + chance.randrange(3)] = chance.choices([*pieces, *AWKWARD], k=chance.randrange(3))
        text = "".join(pieces)[: chance.choice([None, chance.randrange(400)])]
        parsers, finish_reason = readers(dialect, reasoning_of(dialect)), chance.choice(["stop", "length"])
        whole, *others = (runs_of(parsers, each, finish_reason, tools=TOOLS) for each in splits(text, chance))
        assert others == [whole, whole], text


@every_dialect
def test_text_with_no_call_is_all_content(dialect):
    chance = random.Random(0)
    markers = [] if dialect.reader else dialect.markers("tool")
    for _ in range(60):
        text = "".join(chance.choices([*AWKWARD, *markers], k=12))
        content, _, calls = parse(dialect, text, tools=TOOLS)
        assert calls or content == text


@every_syntax
def test_a_call_that_the_token_limit_cuts_is_a_start_of_the_call_and_never_text(dialect, syntax):
    calls = [("water", {"hours": 12, "note": "a <b> 'c'\n", "beds": ["x"]})] * (1 if syntax.separator is None else 2)
    text = syntax.write(calls)
    whole = parse(dialect, [text], tools=TOOLS)[2]
    announced = text.index(syntax.trigger) + len(syntax.trigger) if syntax.trigger else text.index("12")
    for end in range(announced + len("".join(dialect.tokens)), len(text)):
        content, _, read = parse(dialect, [text[:end]], tools=TOOLS, finish_reason="length")
        assert not content, text[:end]
        assert all(name == "water" and whole[0][1].startswith(arguments) for name, arguments in read), text[:end]


@every_syntax
@pytest.mark.parametrize("nested", [False, True])
def test_long_arguments_go_out_as_they_come_and_are_not_kept(dialect, syntax, nested):
    text = syntax.write([("water", {"beds": ["§"]} if nested else {"note": "§"})])
    reader = readers(dialect)[0]()
    reader.start("", TOOLS)
    reader.feed(text.partition("§")[0] + "la")
    assert all(reader.feed(" la") == [ToolArguments(" la")] for _ in range(500))
    assert len(reader.text) + len(reader.held) < 10


@every_syntax
def test_deep_nesting_is_no_error(dialect, syntax):
    text = syntax.write([("water", {"hose": json.loads('{"a": [' * 100 + "]}" * 100)})])
    assert [name for name, _ in parse(dialect, [text], tools=TOOLS)[2]] == ["water"]


def test_no_name_picks_two_dialects():
    for kind in ("tool", "reasoning"):
        names = [name for dialect in DIALECTS if dialect.reads(kind) for name in dialect.names]
        assert len(names) == len(set(names))
