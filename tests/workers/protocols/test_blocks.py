"""What the Responses and Messages APIs promise alike."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import fields

from tailrace.engine.replay.player import Player
from tailrace.ipc.client import Error
from tailrace.ipc.routes import ROUTES
from tailrace.workers.protocols.anthropic.messages import MessagesRequest
from tailrace.workers.protocols.openai.responses.request import ResponsesRequest
from tests.rig import Rig
from tests.workers.protocols import agents
from tests.workers.protocols.agents import BODIES, MESSAGES, PARSERS, RESPONSES, TURN, ask, call, saying
from tests.workers.protocols.cases import quickly, steps_of

each_api = pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
HISTORY = {RESPONSES: "input", MESSAGES: "messages"}
OUTPUT = {RESPONSES: "output", MESSAGES: "content"}
FRAGMENTS = ["<think>", "</think>", "\n", " ", "owl", "🦉", call("water", '{"bed": "a"}'), call("water", '{"a": 1 2}')]


@pytest.fixture(scope="module")
def rig():
    return saying(TURN)


@each_api
@quickly
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=6), limit=st.integers(0, 60))
def test_steps_are_invisible_wherever_the_limit_falls(route, fragments, limit):
    answer = ask(saying("".join(fragments)), route, max_tokens=limit)
    assert answer["usage"]["output_tokens"] <= limit


@each_api
def test_white_space_is_a_block_only_if_the_model_wrote_nothing_else(route):
    assert len(ask(saying("\n" + call("water", "{}") + " \n"), route)[OUTPUT[route]]) == 1
    assert '" \\n"' in json.dumps(ask(saying(" \n"), route)[OUTPUT[route]])
    assert ask(saying(""), route)[OUTPUT[route]] == []


@each_api
@pytest.mark.parametrize("num_chunks", [1, 4, 8, 12])
def test_a_stream_goes_on_with_the_same_bytes_after_its_worker_dies(route, num_chunks):
    def stream(is_killed):
        rig = saying(TURN, race=num_chunks)
        answer = rig.submit(route, BODIES[route] | {"stream": True})
        if is_killed:
            rig.run_until(lambda: len(answer.chunks) >= num_chunks)
            assert not answer.ends
            rig.kill_worker(next(iter(rig.workers)))
            rig.add_worker()
        rig.settle()
        agents.fold(route, answer.data)  # ids and numbers go on
        events = agents.without_ids(agents.named_events(answer.data))
        return [{name: value for name, value in event.items() if name != "item_id"} for event in events]

    assert stream(True) == stream(False)


@each_api
def test_a_failure_in_mid_stream_is_the_last_event_and_closes_no_block(route):
    class Failing(Player):
        def run(self, plan):
            return None if any(answer.chunks[12:] for answer in rig.answers.values()) else super().run(plan)

    rig = Rig(rank=lambda: Failing([steps_of(call("water", json.dumps({"bed": "north " * 200})))], 2), **PARSERS)
    *before, last = agents.named_events(rig.ask(route, BODIES[route] | {"stream": True}).data)
    assert before[-1]["type"].endswith("delta")
    if route == MESSAGES:
        assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    else:
        assert (last["type"], last["sequence_number"]) == ("response.failed", len(before))
        agents.Response.model_validate(last["response"])


@each_api
@pytest.mark.parametrize("text", ["word " * 9000, "x" * 2**21], ids=["tokens", "characters"])
def test_a_prompt_beyond_the_context_gets_the_error_that_makes_agents_compact(rig, route, text):
    refused = rig.ask(route, BODIES[route] | {HISTORY[route]: [{"role": "user", "content": text}], "stream": True})
    error = json.loads(ROUTES[route].errors.body(refused.error))["error"]
    if route == RESPONSES:
        assert (refused.status, error["code"]) == (400, "context_length_exceeded")
    else:
        assert refused.status == 400 and error["message"].startswith("prompt is too long: ")
        assert error["message"].endswith(" tokens > 8191 maximum") == text.startswith("word")
    other = ROUTES[route].errors.body(Error(400, "top_p must be from 0 to 1"))
    assert b"context_length" not in other and b"too long" not in other


SHOWS = "{% for m in messages %}GUARD[{{ m.role }}]{{ m.content }}{% endfor %}"
RAISES = "{%% if %s %%}{{ raise_exception('no') }}{%% endif %%}"
LATE_SYSTEM = "m.role == 'system' and not loop.first"
TEMPLATES = {
    SHOWS.replace("GUARD", ""): "[system]A[system]B[user]C[user]D[system]E[assistant]F[system]G",
    SHOWS.replace("GUARD", RAISES % LATE_SYSTEM): "[system]A+B[user]C[user]D+E[assistant]F[user]G",
    SHOWS.replace("GUARD", f"{{% if {LATE_SYSTEM} %}}{{% continue %}}{{% endif %}}"): (
        "[system]A+B[user]C[user]D+E[assistant]F[user]G"
    ),
    SHOWS.replace("GUARD", RAISES % "(m.role == 'user') != (loop.index0 is even)"): (
        "[user]A+B+C+D+E[assistant]F[user]G"
    ),
    "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}"
    + SHOWS.replace("GUARD", "").replace("messages", "messages if m.role != 'system'"): (
        "[system]A[system]B[user]C[user]D+E[assistant]F[user]G"
    ),
}


@each_api
@pytest.mark.parametrize("template", TEMPLATES, ids=["any", "raises", "drops", "alternates", "hoists"])
def test_every_message_reaches_the_prompt_in_its_place_whatever_the_template_allows(route, template):
    roles = ["system", "system", "user", "user", "system", "assistant", "system"]
    history = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEFG", strict=True)]
    prompt = agents.prompt_of(route, BODIES[route] | {HISTORY[route]: history}, template)
    assert prompt.replace("\n\n", "+") == TEMPLATES[template]


NAMES = sorted({field.name for schema in (ResponsesRequest, MessagesRequest) for field in fields(schema)})
KEYS = ["type", "role", "content", "name", "text", "source", "tools", "format", "input", "output", "id", "schema"]
WORDS = ["user", "assistant", "system", "tool", "function", "custom", "namespace", "reasoning", "function_call", "a"]
WORDS += ["tool_use", "tool_result", "image", "document", "search_result", "thinking", "json_schema", "allowed_tools"]
anything = st.recursive(
    st.sampled_from([None, True, 0, -1, 0.5, "", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)
records = st.lists(st.fixed_dictionaries({"type": st.sampled_from(WORDS)}, optional=dict.fromkeys(KEYS[1:5], anything)))


@each_api
@settings(derandomize=True, deadline=None, max_examples=120)
@given(name=st.sampled_from([*NAMES, *["tools", "input", "content"] * 10]), value=anything | records)
def test_no_value_of_any_field_is_a_server_error(rig, route, name, value):
    change = {HISTORY[route]: [{"role": "user", "content": value}]} if name == "content" else {name: value}
    answer = rig.ask(route, BODIES[route] | {"max_tokens": 2} | change)
    assert answer.error is None or answer.error.status in (400, 404), answer.error
