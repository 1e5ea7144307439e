"""What agents send, through chat templates that make the demands of real ones."""

import json

import pytest

from tailrace.workers.parsers.dialects.history import one_call_a_turn
from tests.workers.parsers.reading import named, parse, tools_with
from tests.workers.protocols.openai.answers import CHAT, HELLO, TOOLS, saying

TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ("low", "xhigh") %}{{ raise_exception("no") }}{% endif %}
{{- "effort " ~ reasoning_effort ~ ";" }}
{%- for tool in tools or () %}{{ tool.function.name + ": " + tool.function.description }}{% endfor %}
{%- for message in messages %}{{ message.content }}
{%- for call in message.tool_calls or () %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}{% endfor %}"""
WRITE = tools_with(write={"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}})


def prompt_of(route, body, monkeypatch):
    rig, prompts = saying("Hi", chat_template=TEMPLATE), []
    new_request = rig.scheduler._intake.new_request
    monkeypatch.setattr(
        rig.scheduler._intake,
        "new_request",
        lambda submit, *rest: (prompts.extend(submit.prompts), new_request(submit, *rest))[1],
    )
    assert rig.ask(route, body | {"max_tokens": 1}).error is None
    return rig.tokenizer.decode(list(prompts[0].token_ids))


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"bed": "ro', '<parameter=INVALID_JSON>\n{"bed": "ro\n'), ("null", "water>\n</f")]
)
def test_a_broken_call_can_be_sent_back_and_a_tool_needs_no_description(arguments, shown, monkeypatch):
    call = {"id": "1", "type": "function", "function": {"name": "water", "arguments": arguments}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "?"},
    ]
    prompt = prompt_of(CHAT, {"messages": messages, "tools": TOOLS}, monkeypatch)
    assert shown in prompt and "water: weed: " in prompt


@pytest.mark.parametrize(
    ("route", "body", "effort"),
    [
        ("/v1/messages", {"messages": HELLO, "output_config": {"effort": "high"}}, "xhigh"),
        ("/v1/messages", {"messages": HELLO, "thinking": {"type": "adaptive"}}, "low"),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "minimal"}}, "low"),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "none"}}, ""),
    ],
)
def test_an_agents_effort_becomes_the_nearest_that_the_template_takes(route, body, effort, monkeypatch):
    assert prompt_of(route, body, monkeypatch).startswith(f"effort {effort};")


def test_parallel_calls_become_turns_that_each_have_their_own_result():
    calls, results = [{"id": "a"}, {"id": "b"}], [{"role": "tool", "tool_call_id": name} for name in "ba"]
    messages = [{"role": "assistant", "content": "So", "tool_calls": calls}, *results, *HELLO]
    one_call_a_turn(messages)
    assert [(each.get("content"), each.get("tool_calls"), each.get("tool_call_id")) for each in messages] == [
        ("So", calls[:1], None), (None, None, "a"), ("", calls[1:], None), (None, None, "b"), ("Hello", None, None),
    ]  # fmt: skip


def test_a_template_that_hides_the_tools_draws_a_warning(caplog):
    rig = saying("Hi", chat_template="{{ messages[0].content }} hides", tool_call_parser="hermes")
    assert rig.ask(CHAT, {"messages": HELLO, "tools": TOOLS}).error is None and "--chat-template" in caplog.text


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder", "minimax_m2"])
def test_a_value_may_hold_the_end_of_a_call(name):
    dialect = named(name)
    arguments = {"text": f"END = '''{''.join(dialect.calls[0].endings)}'''\nprint(END)", "path": "a"}
    text = dialect.calls[0].write([("write", arguments)])
    for pieces in ([text], list(text)):
        [(_, found)] = parse(dialect, pieces, tools=WRITE)[2]
        assert json.loads(found) == arguments


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>\n<parameter=te"),
        (
            "qwen3_coder",
            '<tool_call>\n<function=write>\n<parameter name="path">\na\n</parameter>\n</function>\n</tool_call>',
        ),
        ("glm47", "<tool_call>write<arg_key>path</arg_key>a</arg_value></tool_call>"),
    ],
)
def test_a_call_with_an_argument_gone_wrong_never_looks_whole(name, text):
    for pieces in ([text], list(text)):
        [(_, found)] = parse(named(name), pieces, tools=WRITE)[2]
        assert not found.endswith("}")


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_responses_marks_a_call_that_eos_cut_as_incomplete_and_checks_allowed_tools(kind):
    rig = saying('<tool_call>{"name": "run", "arguments": {"input": "rm -rf /tmp', tool_call_parser="hermes")
    body = {"input": "Hi", "tools": [{"type": kind, "name": "run"}]}
    assert [item["status"] for item in rig.ask("/v1/responses", body).json()["output"]] == ["incomplete"]
    choice = {"type": "allowed_tools", "tools": [{"type": kind, "name": "walk"}]}
    assert "'walk'" in rig.ask("/v1/responses", body | {"tool_choice": choice}).error.message
