"""Schemas as zod, pydantic and others write them: what is enforced, and what is reported as not."""

import copy
import json
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from tailrace.engine.executor.structured_output.trial_compile import compile_here
from tailrace.ipc.generation import Grammar
from tests.engine.executor.rig import Engine, tiny_model

BYTES = LLTokenizer("byte")
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SET = {"type": "array", "items": INTEGER, "uniqueItems": True}


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    below: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]"


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}


def begun(source, text):
    matcher = LLMatcher(BYTES, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher if matcher.consume_tokens(list(text.encode())) else None


def allows(source, value):
    matcher = begun(source, json.dumps(value))
    return matcher is not None and matcher.is_accepting()


def compiled(schema, is_strict=False):
    text = LLMatcher.grammar_from_json_schema(copy.deepcopy(schema), defaults=LAYOUT)
    return compile_here("llguidance", text, [json.dumps(schema)] if is_strict else [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(STRING), {"a": 1}, {"a": "b"}),
        (record({"enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
        (record({"$ref": "#/$defs/Key"}) | {"$defs": {"Key": STRING | {"enum": ["a"]}}}, {"a": 1}, {"c": 1}),
        (record(STRING | {"pattern": "^a+$"}), {"aa": 1}, {"c": 1}),
        (STRING | {"format": "path", "maxLength": 2}, "/a", "/ab"),
        (STRING | {"format": "date"}, "2020-01-01", "soon"),
        (Branch.model_json_schema(), {"kind": "branch", "below": {"kind": "leaf"}}, {"kind": "branch", "below": {}}),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({"type": "object", "properties": {"format": STRING, "not": {"properties": []}}}, {"not": {}}, {"format": 1}),
        ({"type": "STRING", "enum": None, "minLength": 1.0, "required": True}, "a", ""),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(10**15), 1.5),
        (INTEGER | {"minimum": 10**17, "maximum": 10**18}, 2 * 10**17, 5),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, -1.5, "a"),
        (STRING | {"$schema": "http://json-schema.org/schema#", "pattern": "^a[^]\\Z"}, "ab", "abc"),
        ({"$ref": "#/parts/Page[Bed]", "parts": {"Page[Bed]": STRING | {"format": "binary"}}}, "a", 1),
        ({"type": "object", "properties": {"a": INTEGER}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (SET | {"uniqueItems": False}, [1, 1], ["a"]),
    ],
)
def test_these_are_enforced_in_full_even_if_strict(schema, good, bad):
    source, notes = compiled(schema, is_strict=True)
    assert (notes, allows(source, good), allows(source, bad)) == ([], True, False)


@pytest.mark.parametrize(
    ("schema", "name", "good", "bad"),
    [
        (SET, "uniqueItems", [1, 2], ["a"]),
        (record({"maxLength": 2, "pattern": "^a"}), "propertyNames", {"a": 1}, {"b": 1}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5, "a"),
        (STRING | {"pattern": r"^(?!\.)(?!.*(\.\.|[)]))[a.]+\b$"}, "look-around", "a.a", "b"),
        (STRING | {"pattern": r"^(a)\1$", "maxLength": 2}, "pattern", "aa", "aaa"),
        (
            {"patternProperties": {"^a": INTEGER, "b$": INTEGER}, "additionalProperties": False},
            "patternProperties", {"ab": 1}, {"ab": "c"},
        ),
        ({"type": "number", "multipleOf": 1e-12}, "multipleOf", 0.5, "a"),
    ],
)  # fmt: skip
def test_the_rest_of_these_is_enforced_and_strict_refuses_them_by_name(schema, name, good, bad):
    source, [note] = compiled(schema)
    assert (name in note, allows(source, good), allows(source, bad)) == (True, True, False)
    with pytest.raises(ValueError, match=f"strict.*{name}"):
        compiled(schema, is_strict=True)


def test_no_comma_is_allowed_after_which_no_name_could_follow():
    schema = {"properties": {"v": INTEGER}, "patternProperties": {"^v$": {"minimum": 5}}, "additionalProperties": False}
    source, notes = compiled(schema)
    assert not notes and allows(source, {"v": 5}) and not allows(source, {"v": 4}) and not begun(source, '{"v": 5,')
    assert allows(compiled(schema | {"patternProperties": {"^v": INTEGER}})[0], {"v": 4, "vv": 1})


def test_schemas_within_a_lark_grammar_are_read_too_and_only_a_strict_one_is_held_to_all():
    lark = f'\n  ?start: "%json {{" set // %json {{\n  set: %json {json.dumps(SET)}'
    source, [note] = compile_here("grammar", lark, [json.dumps(INTEGER)])
    assert "uniqueItems" in note and begun(source, "%json {[1]").is_accepting()


def test_the_rank_logs_what_it_does_not_enforce_or_refuses_it(caplog):
    engine, text = Engine(tiny_model()), json.dumps(SET)
    assert engine.generate("Hi", grammar=Grammar("json_schema", text), max_tokens=2).text.startswith("[")
    assert "uniqueItems" in caplog.text
    secretive = json.dumps({"type": "string", "pattern": "^(?!secret)a$"})
    engine.generate("Hi", grammar=Grammar("json_schema", secretive), max_tokens=2)
    assert "look-around in the pattern" in caplog.text and "secret" not in caplog.text
    assert "uniqueItems" in engine.generate("Hi", grammar=Grammar("json_schema", text, (text,))).error
