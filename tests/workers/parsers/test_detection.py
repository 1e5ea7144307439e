"""Picking a dialect from a chat template. The templates are made up here, in the manner of the real ones."""

import json

import pytest

from tailrace.workers.parsers.dialects.detection import detect
from tailrace.workers.parsers.syntax import SAMPLE_ID
from tests.workers.parsers.reading import every_syntax, named

OBJECT = "{{ call.function | tojson }}"
EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}§{% endfor %}"


def template(call, before=""):
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}" + call + "{% endfor %}<|end|>"
    return before + "{% for m in messages %}" + turn + "{% endfor %}"


@every_syntax
def test_a_template_is_known_by_the_call_that_it_writes(dialect, syntax):
    call = syntax.write([("probe_tide", {"days": 2, "port": "Brest"})])
    detected = detect(template("{{ " + json.dumps(call, ensure_ascii=False) + " }}"))
    assert detected.syntax_of(detected.calling) == syntax


def test_an_id_after_the_arguments_does_not_hide_the_syntax():
    call = '[TOOL_CALLS][{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}]'
    detected = detect(template(call))
    assert SAMPLE_ID in detected.turn and detected.syntax_of(named("mistral")).is_object


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call><invoke name="{{ call.function.name }}">' + EACH_ARGUMENT.replace("§", "<{{ key }}>{{ value }}"),
        "<tool_call>{{ call.function.name }}: {{ call.function.arguments | tojson }}</tool_call>",
        '<tool_call>{"tool": "{{ call.function.name }}", "args": {{ call.function.arguments | tojson }}}</tool_call>',
        "<tool_call>\n<function={{ call.function.name }}>" + EACH_ARGUMENT.replace("§", "{{ key }}={{ value }};"),
        f"<|begin_calls|><tool_call>{OBJECT}</tool_call>",
        f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
    ],
)
def test_an_unknown_dialect_is_taken_for_no_other_whatever_tags_it_shares(call):
    assert detect(template(call, '{# <tool_call>{"name": ...} <|python_tag|> [TOOL_CALLS] #}')).calling is None


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ('{{ "Write <tool_call>{\\"name\\": ..., \\"arguments\\": ...}</tool_call>" }}', "hermes"),
        ("Write <tool_call><function=name><parameter=key>", "qwen3_coder"),
        ('Environment: ipython {"name": function name, "parameters": ...}', "llama3_json"),
        ("<|tool_list_start|>", "lfm2"),
        ("Write <tool_call><invoke>", "none"),
        ("", "none"),
    ],
)
def test_a_template_that_writes_no_call_is_known_by_what_it_teaches(source, name):
    assert detect(template("", source)).calling is named(name)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("{{ 'a'.split('</think>')[0] }}", "think"),
        ("[THINK]", "mistral"),
        ("<|channel>thought", "gemma4"),
        ("<|channel|>analysis<|message|>", "openai_gptoss"),
        ("{# <think> #}<mm:think>", "minimax_m3"),
        ("{{ '<think{}>'.format(':opensource') }}", "hy_v3"),
        ("<thinking>", "none"),
    ],
)
def test_the_tags_of_reasoning(source, name):
    assert detect(template("") + source).reasoning is named(name, "reasoning")


def history(call):
    calls = [{"id": call_id, "function": {"name": "water", "arguments": {"bed": "é"}}} for call_id in ("x", "y")]
    turn = {"role": "assistant", "content": "Now.", "reasoning_content": "Dry.", "tool_calls": calls}
    messages = [turn, {"role": "tool", "content": "done", "tool_call_id": "y"}]
    detect(template(call)).adapt_history(messages)
    return messages


def test_earlier_calls_are_given_as_each_template_needs_them():
    kimi = "<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>§<|tool_call_end|>"
    turn, result = history(kimi.replace("§", "{{ call.function.arguments | tojson }}"))
    assert [call["id"] for call in turn["tool_calls"]] == ["functions.water:0", result["tool_call_id"]]
    assert result["tool_call_id"] == "functions.water:1"

    harmony = "<|channel|>commentary to=functions.{{ call.function.name }}<|message|>"
    turn, second, _ = history(harmony + "{{ call.function.arguments | tojson }}")
    assert (turn["content"], turn["reasoning_content"]) == ("", "Dry.\nNow.")
    assert (len(turn["tool_calls"]), len(second["tool_calls"]), second["reasoning_content"]) == (1, 1, None)

    printed = '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments }}}</tool_call>'
    for call in printed, "{{ call.function.name + call.function.arguments }}":
        assert history(call)[0]["tool_calls"][0]["function"]["arguments"] == '{"bed": "é"}'

    turn, result = history("[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}")
    assert turn["tool_calls"][1]["id"] == result["tool_call_id"] == "00000000y"
