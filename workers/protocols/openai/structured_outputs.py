"""Every way to ask for structured output, brought to one `Grammar`. Whether it compiles is found out by the ranks."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from tailrace.ipc.generation import Grammar

Json = dict[str, Any]

_ANY_OBJECT = Grammar("json_schema", '{"type":"object"}')
# Each can admit a property that `properties` does not list.
_OPENERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "$ref"}
_OPENERS |= {"allOf", "anyOf", "oneOf", "if", "dependentRequired", "dependentSchemas"}


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's field. Its options for whitespace and back ends are unknown here, and so refused."""

    json: Json | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Json | str | None = None


class _JsonSchema(Struct):
    schema_: Json | None = field(default=None, name="schema")


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    json_schema: _JsonSchema | None = None
    value: Json | str | None = None  # TGI's place for a schema or an expression, where huggingface_hub moves them


def requested_grammar(response_format: Json | None, *others: StructuredOutputs | None) -> Grammar | None:
    grammars = [grammar for fields in others if fields is not None for grammar in _grammars_of(fields)]
    if response_format is not None:
        grammars += _from_response_format(response_format)
    if len(set(grammars)) > 1:
        raise ValueError("only one of response_format, structured_outputs and the guided_* fields may be set")
    return grammars[0] if grammars else None


def call_grammar(tools: Sequence[Json], as_list: bool) -> Grammar:
    """One call to any of `tools`, or a list of one or more, as `{"name": ..., "arguments": ...}`."""
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        function, place = tool["function"], f"#/$defs/tool{number}"
        parameters = _closed(function.get("parameters") or {"properties": {}})
        parameters = {key: value for key, value in parameters.items() if key not in ("$id", "$schema")}
        definitions[f"tool{number}"] = {"type": "object"} | _moved(parameters, place)
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1} if as_list else {"anyOf": calls}
    return Grammar("json_schema", _as_text({"$defs": definitions, **schema}))


def _closed(schema: Any) -> Any:
    """A function takes only the arguments that it lists. Few schemas say so, and a model would go on making more up."""
    if not isinstance(schema, dict) or schema.keys() & _OPENERS:
        return schema
    if "items" in schema:
        return schema | {"items": _closed(schema["items"])}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(str(n) not in listed for n in required):
        return schema
    return schema | {
        "properties": {name: _closed(each) for name, each in listed.items()},
        "additionalProperties": False,
    }


def _moved(schema: Any, place: str) -> Any:
    """The schema with its references to itself corrected for standing at `place` in a larger one."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = place + reference[1:]
    return moved


def _grammars_of(fields: StructuredOutputs) -> list[Grammar]:
    grammars = [_ANY_OBJECT] if fields.json_object else []
    if fields.json is not None:
        grammars.append(Grammar("json_schema", _as_text(fields.json)))
    if fields.regex is not None:
        grammars.append(Grammar("regex", fields.regex))
    if fields.choice is not None:
        if not fields.choice:
            raise ValueError("the list of choices for structured output is empty")
        grammars.append(Grammar("choice", _as_text(fields.choice)))
    if fields.grammar is not None:
        grammars.append(Grammar("grammar", fields.grammar))
    if fields.structural_tag is not None:
        grammars.append(Grammar("structural_tag", _as_text(fields.structural_tag)))
    return grammars


def _from_response_format(response_format: Json) -> list[Grammar]:
    try:
        asked = msgspec.convert(response_format, _ResponseFormat)
    except msgspec.ValidationError as error:
        raise ValueError(f"response_format: {error}") from None
    if asked.type == "text":
        return []
    if asked.type == "structural_tag":
        return [Grammar("structural_tag", _as_text(response_format))]
    if asked.value is not None and asked.type != "json_schema":
        return [Grammar("regex" if asked.type == "regex" else "json_schema", _as_text(asked.value))]
    if asked.type == "json_object":
        return [_ANY_OBJECT]
    if asked.type != "json_schema":
        raise ValueError(f"a response_format of type {asked.type} needs a value")
    if asked.json_schema is None or asked.json_schema.schema_ is None:
        raise ValueError("a response_format of type json_schema needs json_schema.schema")
    return [Grammar("json_schema", _as_text(asked.json_schema.schema_))]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
