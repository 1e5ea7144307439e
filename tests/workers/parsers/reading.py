"""Running a dialect's readers over text, as a worker does."""

import json
from itertools import pairwise

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from tailrace.plugins.formatter import Delta, ToolCallDelta
from tailrace.plugins.parser import Content, Reasoning
from tailrace.workers.parsers.chain import ParserChain, Parsing
from tailrace.workers.parsers.dialect import new_readers
from tailrace.workers.parsers.dialects import choose_dialect
from tailrace.workers.parsers.dialects.table import DIALECTS

quick = settings(derandomize=True, deadline=None, max_examples=120)
CALLING = [dialect for dialect in DIALECTS if dialect.calls]
every_dialect = pytest.mark.parametrize("dialect", CALLING, ids=lambda dialect: dialect.names[0])
every_syntax = pytest.mark.parametrize(
    ("dialect", "syntax"),
    [pytest.param(each, one, id=f"{each.names[0]}-{n}") for each in CALLING for n, one in enumerate(each.calls)],
)


def tools_with(**parameters):
    return [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in parameters.items()]


TOOLS = tools_with(water=None, rest=None)


def named(name, kind="tool"):
    return choose_dialect(kind, name, None)


def readers(calling, reasoning=None, prompt=""):
    reasoning = named(reasoning, "reasoning") if isinstance(reasoning, str) else reasoning
    return new_readers(reasoning, calling, bool(reasoning and reasoning.thought.is_open(prompt)))


def runs_of(parsers, pieces, finish_reason="stop", **options):
    """The parts of all the deltas as (kind, text), with neighbours of one kind joined. A call's kind is its start."""
    chain, runs, calls = ParserChain(Parsing(parsers, **options), "request/0"), [], {}
    for piece, reason in [*((piece, None) for piece in pieces), ("", finish_reason)]:
        delta = Delta(0, piece, [], [], None, finish_reason=reason)
        chain.parse(delta)
        for part in delta.parts:
            if isinstance(part, ToolCallDelta):
                assert (part.name is None) == (part.index in calls), "only a call's first piece has its name"
                kind, text = calls.setdefault(part.index, (part.index, part.id, part.name)), part.arguments
                assert part.name or runs[-1][0] == kind, "a call's pieces follow each other"
            else:
                kind, text = type(part), part.text
            runs.append((kind, runs.pop()[1] + text if runs and runs[-1][0] == kind else text))
    assert list(calls) == list(range(len({call_id for _, call_id, _ in calls.values()})))
    return runs


def parse(calling, pieces, reasoning=None, prompt="", tools=TOOLS, **options):
    """The content, the reasoning, and the calls as (name, arguments)."""
    runs = runs_of(readers(calling, reasoning, prompt), pieces, prompt=prompt, tools=tools, **options)
    content, thought = ("".join(text for kind, text in runs if kind is wanted) for wanted in (Content, Reasoning))
    return content, thought, [(kind[2], text) for kind, text in runs if isinstance(kind, tuple)]


def parse_both_ways(calling, text, reasoning=None, **options):
    whole = parse(calling, [text], reasoning, **options)
    assert parse(calling, text, reasoning, **options) == whole
    return whole


def as_json(calls):
    """For comparing, since True equals 1 in Python."""
    return json.dumps(
        [(name, json.loads(each) if isinstance(each, str) else each) for name, each in calls], sort_keys=True
    )


def cut(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
