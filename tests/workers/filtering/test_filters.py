import json
import re
import sys

import pytest

from tailrace import LLM, BadRequestError, OutputFilter, SamplingParams
from tailrace.ipc.blame import LOOP, NOBODY
from tailrace.ipc.fingerprint import difference
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tailrace.workers.check.filters import check_filter
from tailrace.workers.check.order import FaultError
from tests.rig import Rig
from tests.servers import model_folder
from tests.tailrace.replays import write_trace
from tests.workers.parsers.reading import named
from tests.workers.parsers.test_table import turn
from tests.workers.protocols.cases import ROOT, example, module_of
from tests.workers.protocols.openai.answers import (
    BED,
    CHAT,
    COMPLETIONS,
    HELLO,
    PARSERS,
    TOOLS,
    ask,
    body_for,
    gather,
    saying,
    steps_of,
)

Redact = example("redacting_filter").Redact
CALL = r'{"name": "water", "arguments": {"bed": "ann\u0040example.com\n🦉", "pin": 41111111, "rows": 12}}'
TURN = f"<think>She is ann@example.com</think>Ring 555 0100 22 or wait<tool_call>{CALL}</tool_call>"


def filtered(*texts, filters=(Redact,), **settings):
    return saying(*texts, plugins=filters, output_filter=[each.name for each in filters], **settings)


class Labels(OutputFilter):
    name = "labels"

    def feed(self, text):
        return text.upper()

    def finish(self):
        return f"/{self.field}"


class Forgetful(OutputFilter):
    name = "forgetful"

    def feed(self, text):
        return text.replace("dusk", "****")


@pytest.mark.parametrize("settings", [{"size": 1}, {"size": 3}, {"size": 999}, {"stream_interval": 4}])
def test_content_reasoning_and_calls_are_redacted_under_any_split(settings):
    [choice], _ = ask(filtered(TURN, **PARSERS, **settings), CHAT, tools=TOOLS)
    assert (choice["reasoning"], choice["text"]) == ("She is [redacted]", "Ring [redacted] or wait")
    assert choice["calls"] == [["water", r'{"bed": "[redacted]\n🦉", "pin": "[redacted]", "rows": 12}']]


def test_what_was_held_back_keeps_its_place_among_blocks():
    body = {"messages": HELLO, "max_tokens": 999, "tools": [{"name": "water", "input_schema": BED}]}
    thought, text, call = filtered(TURN, **PARSERS).ask("/v1/messages", body).json()["content"]
    assert (thought["thinking"], text["text"]) == ("She is [redacted]", "Ring [redacted] or wait")
    assert call["input"] == {"bed": "[redacted]\n🦉", "pin": "[redacted]", "rows": 12}


def test_filters_run_in_order_and_know_their_field():
    text = '<think>a@b</think>c<tool_call>{"name": "weed", "arguments": {"k": null}}</tool_call>d e'
    [choice], _ = ask(filtered(text, filters=(Redact, Labels), **PARSERS), CHAT, tools=TOOLS, stop=" e")
    assert (choice["reasoning"], choice["text"]) == ("[REDACTED]/reasoning", "C/contentD/content")
    assert choice["calls"] == [["WEED/tool_name", '{"K/tool_arguments": null}']]
    assert choice["stop_reason"] == " E/stop_reason"


def test_a_calls_id_does_not_spell_its_name():
    dialect = named("kimi_k2", "tool")
    rig = filtered(turn(dialect, dialect.calls[0], [("dial_41111111", {})]), tool_call_parser="kimi_k2")
    [call] = rig.ask(CHAT, body_for(CHAT, tools=TOOLS)).json()["choices"][0]["message"]["tool_calls"]
    assert call["id"] == "functions.dial_[redacted]:0"


def test_a_stop_id_shows_only_if_its_text_could():
    [[stop_id]] = steps_of(" dusk")
    for kind, shown in ((Redact, stop_id), (Forgetful, -1)):
        [choice], _ = ask(filtered("At dusk", filters=[kind]), COMPLETIONS, stop_token_ids=[stop_id])
        assert choice["stop_reason"] == shown


@pytest.mark.parametrize("more", [{}, {"tools": TOOLS}])
def test_an_answer_in_json_stays_json(more):
    rig = filtered(r'{"to": "ann\u0040example.com", "pin": 41111111}', **PARSERS)
    [choice], _ = ask(rig, CHAT, response_format={"type": "json_object"}, **more)
    assert json.loads(choice["text"]) == {"to": "[redacted]", "pin": "[redacted]"}


@pytest.mark.parametrize("settings", [{}, {"stream_interval": 4}])
def test_a_long_plain_answer_of_known_tokens_takes_no_way_around(settings):
    rig = filtered(" on" * 200, filters=[Labels], **settings)
    for route in (CHAT, COMPLETIONS):
        assert ask(rig, route)[0][0]["text"] == " ON" * 200 + "/content"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fail", [int, sys.exit, lambda text: None])
def test_a_filter_that_fails_lets_nothing_through_and_ends_only_its_request(fail, stream):
    class Failing(Redact):
        name = "failing"

        def feed(self, text):
            return fail(self.held + text) if "@" in text else super().feed(text)

    rig = filtered("Write to zed@example.com today", "All is well", filters=[Failing])
    failed, other = (rig.submit(COMPLETIONS, body_for(COMPLETIONS, seed=seed, stream=stream)) for seed in (0, 1))
    rig.settle()
    assert failed.error.status == 500 and other.error is None
    assert not re.search("zed|example|today", failed.data.decode() + failed.error.message)


@pytest.mark.parametrize("num_chunks", range(1, 12, 2))
def test_another_worker_goes_on_with_what_was_held_back(num_chunks):
    rig = filtered(TURN, **PARSERS)
    expected, _ = ask(rig, CHAT, tools=TOOLS)
    answer = rig.submit(CHAT, body_for(CHAT, tools=TOOLS, stream=True))
    rig.run_until(lambda: len(answer.chunks) >= num_chunks)
    assert not answer.ends
    rig.kill_worker(*rig.workers)
    rig.add_worker()
    rig.settle()
    assert gather(answer.events()[:-1])[0] == expected


def test_the_request_is_blamed_while_its_filter_runs():
    blamed = []

    class Spy(OutputFilter):
        name = "spy"

        def feed(self, text):
            blamed.extend(note[LOOP] for note in rig._notes.values())
            return text

    rig = filtered("Owls hunt at dusk", filters=[Spy])
    ask(rig, CHAT)
    assert len(set(blamed)) == 2 and NOBODY not in blamed


def test_a_filter_that_cannot_be_enforced_stops_the_launch(caplog):
    with pytest.raises(ValueError, match="no output filter is named 'redcat'; loaded with --plugin: redact"):
        Rig(plugins=[Redact], output_filter=["redcat"])
    with pytest.raises(ValueError, match="--output-filter is empty"):
        check(Settings(model="m", output_filter=[""]))
    with pytest.raises(ValueError, match="excludes --grpc-port"):
        check(Settings(model="m", output_filter=["redact"], grpc_port=0))
    Rig(plugins=[Redact])
    assert "redact is loaded but does nothing" in caplog.text


def test_a_batch_can_tell_filtered_rows_from_others():
    one, other = (rig.ask("/v1/models", {}).json()["data"][0]["fingerprint"] for rig in (saying(""), filtered("")))
    assert difference(one, other) == "output filter"


def test_the_python_api(tmp_path):
    trace = write_trace(tmp_path / "trace", [steps_of(" Ring 555 0100 22", 2)])
    with LLM(model_folder(), replay=trace, plugin=ROOT / "examples/redacting_filter.py", output_filter="redact") as llm:
        [output] = llm.generate("Hi", SamplingParams(max_tokens=99)).outputs
        assert output.text == " Ring [redacted]" and set(output.token_ids) == {-1}
        for more in {"best_of": 2, "temperature": 1.0}, {"detokenize": False}:
            assert llm.generate("Hi", SamplingParams(max_tokens=99, **more)).outputs[0].text == output.text
        with pytest.raises(BadRequestError, match="logprobs"):
            llm.generate("Hi", SamplingParams(logprobs=1))


def checked(kind):
    return check_filter(kind, [], lambda case: None)


def test_check_proves_the_example_and_the_manuals():
    page = (ROOT / "docs/output-filters.md").read_text()
    assert f"output filter redact: {checked(Redact)}\n" in page
    assert checked(module_of(re.search("```python\n(.*?)```", page, re.DOTALL)[1]).Codename).endswith("every split")


def test_check_names_each_fault():
    class Lax(Redact):
        examples = {"a@b": "*"}  # noqa: RUF012

    class Shared(OutputFilter):
        held = []  # noqa: RUF012

        def feed(self, text):
            self.held.append(text)
            return ""

        def finish(self):
            return "".join(self.held.pop(0) for _ in list(self.held))

    class Rare(OutputFilter):
        """Only one piece in one place shows it, which a sample of splits would miss."""

        def feed(self, text):
            return "" if text == "s 🦉 hunt at " else text

    verdicts = {Lax: "its example says", Forgetful: "where the text is cut", Shared: "mixes up", Rare: "is cut"}
    for kind, verdict in (verdicts | {OutputFilter: "has no feed method"}).items():
        with pytest.raises(FaultError, match=verdict):
            checked(kind)


def test_check_says_when_it_has_only_sampled():
    class Opaque(Labels):
        def __init__(self):
            self.handle = object()

    assert "the rest under a sample" in checked(Opaque)
