"""What a `Dialect` record decides, seen through the chat route, and the order of a delta's parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.ipc.generation import Grammar
from tailrace.plugins.formatter import Delta, ToolCallDelta
from tailrace.plugins.parser import Content, Reasoning, ToolArguments, ToolCallStart
from tailrace.workers.parsers import dialects
from tailrace.workers.parsers.chain import ParserChain, Parsing
from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.dialects.hermes import HermesParser
from tailrace.workers.parsers.dialects.think import ThinkParser
from tailrace.workers.parsers.reader import Reader
from tests.workers.parsers.test_parsers import CALL, cut, quick
from tests.workers.protocols.openai.answers import CHAT, TOOLS, body_for, saying


class Channels(Reader):
    """`(reasoning)text@name arguments;`, any number of times."""

    kind = "tool"

    def read(self):
        while (yield from self.pass_until("(", Content)):
            yield from self.pass_until(")", Reasoning)
            if (yield from self.pass_until("@", Content)):
                self.parts.append(ToolCallStart("water"))
                yield from self.pass_until(";", ToolArguments)


@pytest.fixture
def forced_tools(monkeypatch):
    seen = []
    record = Dialect(
        names=("channels",),
        reader=Channels,
        fits_template=lambda template: "im_start" in template,
        reasoning_tags=("(", ")"),
        new_call_id=lambda digits, index, name: f"{name}:{index}",
        forced_grammar=lambda tools, several: seen.append(tools) or Grammar("regex", ".*"),
        forced_reader=Channels,
    )
    monkeypatch.setattr(dialects, "DIALECTS", [*dialects.DIALECTS, record])
    return seen


@pytest.mark.parametrize("tool_choice", ["auto", "required", "none"])
def test_one_reader_gives_reasoning_text_and_calls(forced_tools, tool_choice):
    rig = saying('(Dry) So (hm @{"bed": 1};', size=1)
    message = rig.ask(CHAT, body_for(CHAT, tools=TOOLS, tool_choice=tool_choice)).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Dry", " So (hm ")
    calls = [(call["id"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    assert calls == ([] if tool_choice == "none" else [("water:0", '{"bed": 1}')])
    assert forced_tools == ([TOOLS] if tool_choice == "required" else [])


def test_no_name_picks_two_dialects():
    for kind in ("tool", "reasoning"):
        names = [name for dialect in dialects.DIALECTS if dialect.reads(kind) for name in dialect.names]
        assert len(names) == len(set(names))


def runs_of(parsers, pieces, **options):
    """The parts of all the deltas as (kind, text), with neighbours of one kind joined."""
    chain, runs = ParserChain(Parsing(parsers, "", **options), "request/0"), []
    for number, piece in enumerate(pieces, 1):
        delta = Delta(0, piece, [], [], None, finish_reason="stop" if number == len(pieces) else None)
        chain.parse(delta)
        for part in delta.parts:
            kind, text = (part.index, part.arguments) if isinstance(part, ToolCallDelta) else (type(part), part.text)
            runs.append((kind, runs.pop()[1] + text if runs and runs[-1][0] == kind else text))
    return runs


@quick
@given(data=st.data())
def test_parts_keep_their_order_wherever_the_text_is_cut(data):
    pieces = cut(f"<think>Dry</think>So<tool_call>{CALL}</tool_call>Done", data)
    answer = [(Content, "So"), (0, '{"bed": 1}'), (Content, "Done")]
    assert runs_of([ThinkParser, HermesParser], pieces) == [(Reasoning, "Dry"), *answer]
    assert runs_of([ThinkParser, HermesParser], pieces, include_reasoning=False) == answer
    later = [(Content, "a"), (Reasoning, "b"), (0, "{ }"), (Reasoning, "c"), (Content, "d")]
    assert runs_of([Channels], cut("a(b)@{ };(c)d", data)) == later
