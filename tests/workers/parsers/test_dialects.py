"""Each family's output, spelt out here and not taken from the table: as it should be, and as models get it wrong."""

import pytest

from tailrace.plugins.parser import Content, Reasoning
from tests.workers.parsers.reading import as_json, named, parse_both_ways, readers, runs_of, tools_with

TOOLS = tools_with(water={"properties": {"bed": {"type": "string"}, "litres": {"type": "integer"}}}, rest=None)
WATER, REST = ("water", {"bed": "7", "litres": 2}), ("rest", {})
JSON = '{"bed": "7", "litres": 2}'
M3 = "]<]minimax[>["


def dsml(block, prefix="｜DSML｜"):
    return (
        f'<@{block}>\n<@invoke name="water">\n<@parameter name="bed" string="true">7</@parameter>\n'
        '<@parameter name="litres" string="false">2</@parameter>\n</@invoke>\n'
        f'<@invoke name="rest">\n\n</@invoke>\n</@{block}>'
    ).replace("@", prefix)


OUTPUTS = {
    "qwen3_coder": "<tool_call>\n<function=water>\n<parameter=bed>\n7\n</parameter>\n<parameter=litres>\n2\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=rest>\n</function>\n</tool_call>",
    "seed_oss": "<seed:tool_call>\n<function=water>\n<parameter=bed>7</parameter>\n<parameter=litres>2</parameter>\n"
    "</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=rest>\n</function>\n</seed:tool_call>",
    "glm45": "<tool_call>water\n<arg_key>bed</arg_key>\n<arg_value>7</arg_value>\n<arg_key>litres</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>rest\n</tool_call>",
    "glm47": "<tool_call>water<arg_key>bed</arg_key><arg_value>7</arg_value><arg_key>litres</arg_key>"
    "<arg_value>2</arg_value></tool_call><tool_call>rest</tool_call>",
    "hy_v3": "<tool_calls>\n<tool_call>water<tool_sep>\n<arg_key>bed</arg_key>\n<arg_value>7</arg_value>\n"
    "<arg_key>litres</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>rest<tool_sep>\n</tool_call>\n"
    "</tool_calls>".replace(">", ":opensource>"),
    "openai": f" to=functions.water<|channel|>commentary json<|message|>{JSON}<|end|><|start|>assistant"
    "<|channel|>commentary to=functions.rest <|constrain|>json<|message|><|call|>",
    "gemma4": '<|tool_call>call:water{bed:<|"|>7<|"|>,litres:2}<tool_call|><|tool_call>call:rest{}<tool_call|>',
    "mistral": f"[TOOL_CALLS]water[CALL_ID]abcDEF123[ARGS]{JSON}[TOOL_CALLS]rest[ARGS]{{}}",
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>water\n```json\n{JSON}\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>rest\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>water<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>rest<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": "\n\n" + dsml("function_calls"),
    "deepseek_v4": "\n\n" + dsml("tool_calls"),
    "deepseek_v41": dsml("calls", "｜DSML｜ "),
    "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.water:0<|tool_call_argument_begin|>{JSON}"
    "<|tool_call_end|> <|tool_call_begin|> rest:1 <|tool_call_argument_begin|> {} <|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="water">\n<parameter name="bed">7</parameter>\n'
    "<parameter name='litres'>2</parameter>\n</invoke>\n<invoke name=rest>\n</invoke>\n</minimax:tool_call>",
    "minimax_m3": '<tool_call>\n<invoke name="water"><bed>7</bed><litres>2</litres></invoke>\n'
    '<invoke name="rest"></invoke>\n</tool_call>'.replace("<", f"{M3}<"),
    "lfm2": '<|tool_call_start|>[water(bed="7", litres=2), rest()]<|tool_call_end|>',
    "olmo3": "<function_calls>water(bed='7', litres=2)\nrest()</function_calls>",
    "pythonic": "[\n  water(bed = '7', litres = 2,),\n  rest(),\n]",
    "llama4_pythonic": "<|python_start|>[water(bed=7, litres='2'), rest()]<|python_end|>",
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_familys_calls(name):
    content, _, calls = parse_both_ways(named(name), OUTPUTS[name], tools=TOOLS)
    assert (content, as_json(calls)) == ("", as_json([WATER, REST]))


@pytest.mark.parametrize(
    "text",
    [
        "<function=water><parameter=bed>7</parameter><parameter=litres>2</parameter></function></tool_call>",
        "<tool_call><function=water>\n<parameter=bed>\n7\n<parameter=litres>\n2\n</function>\n</tool_call>",
        "<tool_call><function=water><parameter=bed>7</parameter><parameter=litres>2</parameter></tool_call>",
        "<tool_call><function=water><parameter=bed>7</parameter><parameter=litres>2</parameter>",
        f'<tool_call>{{"name": "water", "arguments": {JSON}}}</tool_call>',
    ],
)
def test_qwen_leaves_tags_out(text):
    content, _, calls = parse_both_ways(named("qwen3_coder"), text, tools=TOOLS)
    assert (content, as_json(calls)) == ("", as_json([WATER]))


def value_of(name, spelling, schema, text):
    tools = tools_with(set={"properties": {"to": schema}, "$defs": {"Count": {"type": "integer"}}})
    [(_, arguments)] = parse_both_ways(named(name), spelling.replace("§", text), tools=tools)[2]
    return arguments.removeprefix('{"to": ').removesuffix("}")


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
POM = "<a>\n<parameter>x</parameter>\n</a>\n<parameter=other>\n</function>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", '"null"'), ({"type": "string"}, "\n [1]\n", r'"\n [1]\n"'),
        ({"type": "string"}, POM, '"' + POM.replace("\n", r"\n") + '"'), ({"type": "string"}, "", '""'),
        (OPTIONAL_TEXT, "None", "null"), (OPTIONAL_TEXT, "none", '"none"'), (OPTIONAL_TEXT, "12", '"12"'),
        ({"type": "string", "nullable": True}, "null", "null"), ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"enum": [1, 2]}, "1", "1"), ({"allOf": [{"$ref": "#/$defs/Count"}]}, " 3.0 ", "3"),
        ({"type": "integer"}, "+07", "7"), ({"type": "integer"}, "many", '"many"'), ({"type": "int"}, "3", "3"),
        ({"type": "number"}, "2.0", "2.0"), ({"type": "number"}, ".5", "0.5"), ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "BOOLEAN"}, "True", "true"), ({"type": "boolean"}, "null", "null"),
        ({"type": "object"}, "{'a': (True, None)}", '{"a": [true, null]}'),
        ({"type": "array"}, '["a\\/b", "\\ud83e\\udd89"]', '["a/b", "\\ud83e\\udd89"]'),
        ({"type": "array"}, "[1] and 2", "[1] and 2"), ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({"type": ["string", "array"]}, "[1] and 2", '"[1] and 2"'), ({}, "12", "12"), ({}, "012", '"012"'),
        (True, "12 beds", '"12 beds"'), ({"$ref": "#/properties/to"}, "12", "12"), ({"type": 5, "anyOf": 5}, "1", "1"),
    ],
)  # fmt: skip
def test_the_schema_types_a_bare_value(schema, text, value):
    spelling = "<tool_call>\n<function=set>\n<parameter=to>\n§\n</parameter>\n</function>\n</tool_call>"
    assert value_of("qwen3_xml", spelling, schema, text) == value


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [({}, ' string="true">1', '"1"'), ({}, ' string="false">1', "1"), ({"type": "integer"}, ' string="true">1', "1"),
     ({"type": "string"}, ' string="false">1', '"1"'), ({"type": "string"}, ">1", '"1"')],
)  # fmt: skip
def test_deepseek_says_the_type_where_the_schema_does_not(schema, text, value):
    spelling = '<@tool_calls><@invoke name="set"><@parameter name="to"§</@parameter></@invoke></@tool_calls>'
    assert value_of("deepseek_v4", spelling.replace("@", "｜DSML｜"), schema, text) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"'\x41\101\N{OWL}\d\/'", r'"AA\ud83e\udd89\\d\\/"'), ("'''a'b\n'''", r'''"a'b\n"'''), ("''", '""'),
        (r"r'\d\n'", r'"\\d\\n"'), ("'it's'", '''"it's"'''), ("-1_000", "-1000"), ("red", '"red"'),
        ("{1: (), 'a': {},}", '{"1": [], "a": {}}'), (r"'\xzz'", r'"\\xzz"'),
    ],
)  # fmt: skip
def test_python_literals(text, value):
    assert value_of("pythonic", "[set(to=§)]", {}, text) == value


def test_harmony_keeps_its_messages_in_order():
    text = (
        "<|channel|>analysis<|message|>Dry<|end|><|start|>assistant<|channel|>commentary<|message|>Looking<|end|>"
        "<|start|>assistant<|channel|>analysis to=browser.open<|message|>{}<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Wet <|return"
    )
    runs = [(Reasoning, "Dry"), (Content, "Looking"), (Reasoning, "\n{}"), (Content, "\nWet <|return")]
    assert runs_of(readers(named("openai")), text) == runs
    assert runs_of(readers(named("openai")), [text], include_reasoning=False) == [(Content, "Looking\nWet <|return")]


def test_harmony_goes_on_with_a_message_that_the_prompt_has_begun():
    prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>analysis<|message|>It is"
    assert parse_both_ways(named("openai"), " dry<|end|>", prompt=prompt) == ("", " dry", [])
