"""A worker's death is laid to the request whose user code was running, and never to one that runs only ours."""

import asyncio
import socket
import sys

import pytest

from tailrace import Formatter
from tailrace.ipc.blame import NOBODY
from tailrace.lmi import output_formatter
from tailrace.plugins.parser import Content, Parser
from tailrace.plugins.processor import RequestProcessor
from tailrace.workers.transcript import Transcript
from tests.rig import Rig
from tests.workers.protocols.cases import CHAT, INVOCATIONS, MESSAGES, trace_of
from tests.workers.protocols.openai.answers import PARSERS, TOOLS


class Mine(Formatter):
    name = "mine"

    def format(self, delta):
        return delta.text


class MyParser(Parser):
    name, kind = "mine", "reasoning"

    def feed(self, text):
        return [Content(text)]


class DataProcessor:
    def process_response_dict(self, response):
        return response


@output_formatter
def lmi_function(output):
    return ""


def my_post_processor(result, args):
    return 1


def post_processed(name=None, **args):
    chat_args = {"role": "assistant", "model": "any"} | args
    return {"post_processor": {"name": name, "args_class": "ChatPostprocArgs", "args": chat_args}}


PLUGINS = [Mine, MyParser, lmi_function, my_post_processor]
WITH_MY_PARSER = {"reasoning_parser": "mine"}
CASES = {
    "a plain chat": (False, CHAT, {}, {}),
    "our parsers": (False, CHAT, {"tools": TOOLS}, PARSERS),
    "a forced call": (False, CHAT, {"tools": TOOLS, "tool_choice": "required"}, PARSERS),
    "our LMI format": (False, INVOCATIONS, {}, {}),
    "our deltas": (False, "generate", {}, {}),
    "our post-processor": (False, "generate", post_processed("chat_stream_post_processor"), PARSERS),
    "a formatter": (True, CHAT, {"output_formatter": "mine"}, {}),
    "a formatter on generate": (True, "generate", {"output_formatter": "mine"}, {}),
    "a formatter for LMI's chat": (True, INVOCATIONS, {"output_formatter": "mine"}, {}),
    "a formatter for LMI": (True, INVOCATIONS, {"inputs": "Hi", "parameters": {"output_formatter": "mine"}}, {}),
    "an LMI function": (True, INVOCATIONS, {"inputs": "Hi"}, {}),
    "a parser": (True, CHAT, {}, WITH_MY_PARSER),
    "a parser beside ours": (True, CHAT, {"tools": TOOLS}, PARSERS | WITH_MY_PARSER),
    "a parser in a post-processor's args": (True, "generate", post_processed(**WITH_MY_PARSER), {}),
    "a post-processor": (True, "generate", post_processed("my_post_processor"), {}),
    "a data processor": (True, CHAT, {}, {"plugins": [DataProcessor]}),
}


def blames_anyone(rig):
    [note] = rig._notes.values()
    return note[0] != NOBODY


@pytest.mark.parametrize("case", CASES)
def test_a_request_is_blamed_while_its_tokens_are_read_only_if_it_runs_a_users_code(case, monkeypatch):
    is_blamed, route, fields, settings = CASES[case]
    rig, seen, advance = Rig(trace_of()[:1], **{"plugins": PLUGINS} | settings), set(), Transcript.advance

    def watched(transcript, event):
        seen.add(blames_anyone(rig))
        return advance(transcript, event)

    monkeypatch.setattr(Transcript, "advance", watched)
    assert rig.ask(route, {"messages": MESSAGES, "stream": True} | fields).error is None
    assert seen == {is_blamed} and not blames_anyone(rig)


def test_a_request_is_blamed_while_a_processor_reads_it():
    seen = []

    class Watching(RequestProcessor):
        def process(self, route, body):
            seen.append(blames_anyone(rig))

    rig = Rig(trace_of(), plugins=[Watching])
    assert rig.ask(CHAT, {"messages": MESSAGES}).error is None
    assert seen == [True] and not blames_anyone(rig)


class ExitsInAReader(Formatter):
    name = "exits-in-a-reader"

    async def format(self, delta):
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        called = loop.create_future()

        def on_readable():
            loop.remove_reader(ours)
            called.set_result(None)
            sys.exit()

        with ours, theirs:
            theirs.send(b"x")
            loop.add_reader(ours, on_readable)
            await called
        return "lived"


def test_an_exit_in_a_callback_of_a_socket_stops_no_worker():
    answer = Rig(plugins=[ExitsInAReader]).ask("generate", {"prompt": "a", "output_formatter": "exits-in-a-reader"})
    assert answer.data == b"lived"
