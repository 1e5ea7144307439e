"""The formatter contract that every adapter stands on."""

import asyncio

import pytest
from hypothesis import given

from tailrace import Formatter, RequestProcessor
from tests.rig import Rig
from tests.workers.protocols.cases import (
    CHAT,
    COMPLETIONS,
    INVOCATIONS,
    MESSAGES,
    SENTENCE,
    cuts,
    example,
    invoke,
    quickly,
    steps_of,
    texts,
    trace_of,
)
from tests.workers.protocols.fastdeploy.test_adapter import AsyncShout, gathered
from tests.workers.protocols.lmi.test_functions import awaiting


async def later(value, turns=1):
    for _ in range(turns):
        await asyncio.sleep(0)
    return value


class Awaitable:
    def __init__(self, value):
        self.value = value

    def __await__(self):
        return later(self.value).__await__()


WAYS = {
    "plain": lambda text: text,
    "bytes": str.encode,
    "coroutine": lambda text: later(text, len(text) % 4),
    "nested": lambda text: later(later(text)),
    "task": lambda text: asyncio.ensure_future(later(text)),
    "thread": lambda text: asyncio.to_thread(str, text),
    "object": Awaitable,
    "sometimes": lambda text: later(text, 3) if len(text) % 2 else text,
}


class Brackets(Formatter):
    name = "brackets"

    def start(self):
        self.content_type = "text/x-brackets"
        self.way = WAYS[self.request.body.get("way", "plain")]
        return self.way("[")

    def format(self, delta):
        return self.way(delta.text)

    def finish(self, usage):
        return self.way(f"]{usage.completion_tokens}")


def asking(name, route=COMPLETIONS, **more):
    fields = {"seed": 0, "max_tokens": 999, "output_formatter": name}
    if route == INVOCATIONS:
        return route, {"inputs": "Hi", "parameters": fields} | more
    return route, ({"messages": MESSAGES} if route == CHAT else {"prompt": "Hi"}) | fields | more


@pytest.mark.parametrize("way", WAYS)
@quickly
@given(texts, cuts)
def test_output_is_in_order_however_it_is_returned(way, text, at):
    rig = Rig([steps_of(text, at)], plugins=[Brackets])
    routes = (CHAT, COMPLETIONS, INVOCATIONS)
    answers = [rig.submit(*asking("brackets", r, way=way, stream=s)) for r in routes for s in (False, True)]
    rig.settle()
    expected = f"[{text.replace('<|im_start|>', '')}]{len(steps_of(text))}".encode()
    assert {(a.content_type, a.data, len(a.ends)) for a in answers} == {("text/x-brackets", expected, 1)}


def test_one_that_awaits_holds_up_no_other_and_is_never_called_twice_at_once():
    gate, inside = asyncio.Event(), []

    class Waits(Formatter):
        name = "waits"

        async def format(self, delta):
            inside.append(self)
            await gate.wait()
            assert [inside.pop(), *inside] == [self]
            return delta.text

    rig = Rig(trace_of(), plugins=[Waits, Brackets])
    waiting = rig.submit(*asking("waits", stream=True))
    rig.run_until(lambda: inside)
    assert SENTENCE.encode() in rig.ask(*asking("brackets", way="coroutine")).data
    assert not any(waiting.chunks) and len(inside) == 1
    gate.set()
    rig.settle()
    assert waiting.data.decode() == SENTENCE


def test_an_abort_cancels_what_a_formatter_awaits():
    states = []

    class Stuck(Formatter):
        name = "stuck"

        async def format(self, delta):
            try:
                states.append("waiting")
                await asyncio.Event().wait()
            finally:
                states.append("cancelled")

    rig = Rig(trace_of(), plugins=[Stuck])
    rig.submit(*asking("stuck"))
    rig.run_until(lambda: states)
    rig.abort(0)
    rig.run_until(lambda: states == ["waiting", "cancelled"])


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


ERRORS = [KeyError, StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("method", ["start", "format", "finish"])
@pytest.mark.parametrize("error", [*ERRORS, UnprintableError])
def test_any_exception_fails_its_request_alone_with_the_traceback_logged(error, method, is_async, caplog):
    def explode(*arguments):
        raise error("on purpose")

    async def explode_later(*arguments):
        await asyncio.sleep(0)
        explode()

    broken = type("Broken", (Brackets,), {"name": "broken", method: explode_later if is_async else explode})
    rig = Rig(trace_of(), plugins=[broken, Brackets])
    answers = [rig.submit(*asking(name, stream=s)) for name in ("broken", "brackets") for s in (False, True)]
    rig.settle()
    assert [[end.error and end.error.status for end in answer.ends] for answer in answers] == [[500]] * 2 + [[None]] * 2
    assert answers[0].status == 500 and all(SENTENCE.encode() in answer.data for answer in answers[2:])
    assert caplog.text.count("in explode\n") == 2
    assert not any(worker._responses for worker in rig.workers.values())


@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_while_it_is_built_fails_its_request_alone(error, caplog):
    class Broken(Formatter):
        name = "broken"

        def __init__(self):
            raise error("on purpose")

    rig = Rig(trace_of(), plugins=[Broken])
    assert rig.ask(*asking("broken")).status == 500 and "in __init__" in caplog.text
    assert invoke(rig).json() == {"generated_text": SENTENCE}


@pytest.mark.parametrize("second_error", [None, *ERRORS])
def test_a_stream_that_fails_gets_its_formatters_last_words_if_it_has_any(second_error):
    class Fails(Formatter):
        name = "fails"

        def format(self, delta):
            return 7 if "dusk" in delta.text else delta.text

        def error(self, status, message):
            if second_error:
                raise second_error("again")
            return f"<{status}>"

    answer = Rig(trace_of(), plugins=[Fails]).ask(*asking("fails", stream=True))
    assert answer.data.decode() == " Owls 🦉 hunt at" + ("" if second_error else "<500>")
    assert "must return str, bytes or None" in answer.error.message


@pytest.mark.parametrize("race", range(5))
def test_a_rebuilt_request_runs_every_call_again_and_sends_no_byte_twice(race):
    calls = []

    class Counts(Formatter):
        name = "counts"

        def start(self):
            calls.append([])
            self.seen = calls[-1]

        async def format(self, delta):
            self.seen.append(delta.token_ids)
            return f"{len(self.seen)}{delta.text}"

    steps = steps_of(" owl" * 39, range(0, 40, 2)[1:])
    rig = Rig([steps], plugins=[Counts, awaiting, AsyncShout], race=race)
    answers = [rig.submit(*asking(name, INVOCATIONS, stream=True)) for name in ("counts", "awaiting")]
    processed = rig.submit(COMPLETIONS, {"prompt": "Hi", "max_tokens": 99, "stream": True})
    rig.run_until(lambda: len(answers[0].chunks) > 2)
    rig.kill_worker(*rig.workers)
    rig.add_worker()
    rig.settle()
    assert calls[1] == steps and calls[0] == steps[: len(calls[0])]
    assert answers[0].data.decode() == "".join(f"{count} owl owl" for count in range(1, 20)) + "20 owl"
    assert answers[1].data.decode() == f"[{' owl' * 39}]"
    assert "".join(event["choices"][0]["text"] for event in processed.events()[:-1]) == " OWL" * 39


def test_processors_run_in_order_and_may_refuse(caplog):
    class First(RequestProcessor):
        async def process(self, route, body):
            if body["prompt"] == "no":
                raise ValueError("not allowed")
            if body["prompt"] == "exit":
                raise SystemExit
            return body | {"prompt": f"{route} {body['prompt']}"}

    class Second(RequestProcessor):
        def process(self, route, body):
            body.update(prompt=body["prompt"].upper(), echo=True, max_tokens=0)

    rig = Rig(plugins=[First, Second, First])
    refused = rig.ask(COMPLETIONS, {"prompt": "no"})
    assert (refused.status, refused.error.message) == (400, "not allowed")
    assert rig.ask(COMPLETIONS, {"prompt": "exit"}).status == 500 and "SystemExit" in caplog.text
    assert rig.ask(COMPLETIONS, {"prompt": "hi"}).json()["choices"][0]["text"] == "/V1/COMPLETIONS HI"


@pytest.mark.parametrize("seed", range(3))
def test_the_example_formatter(seed):
    rig = Rig(trace_of(), plugins=[example("sse_formatter")])
    *pieces, finish, done = rig.ask(*asking("events", stream=True, seed=seed)).events()
    assert "".join(piece["text"] for piece in pieces) == SENTENCE
    assert (finish["reason"], done["tokens"]) == ("stop", len(steps_of(SENTENCE)))


@quickly
@given(cuts)
def test_the_example_parser(at):
    trace = [steps_of("[plan]Look [up].[/plan]At dusk. [pla", at)]
    rig = Rig(trace, plugins=[example("reasoning_parser")], reasoning_parser="plan")
    assert gathered(rig, CHAT, True) == gathered(rig, CHAT, False) == [["At dusk. [pla", "Look [up].", "", "stop"]]


def test_a_formatter_gets_the_prompts_ids_as_plain_lists():
    class Prompts(Formatter):
        name = "prompts"

        def format(self, delta):
            return None

        def finish(self, usage):
            return repr((self.request.prompt_lengths, self.request.prompt_token_ids))

    answer = Rig(plugins=[Prompts]).ask("/v1/completions", {"prompt": [[5, 6], [7]], "output_formatter": "prompts"})
    assert answer.data == b"([2, 1], [[5, 6], [7]])"
