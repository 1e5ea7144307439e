"""Every way to ask for structured output, brought to one `Grammar`. Whether it compiles is found out by the ranks."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from tailrace.ipc.generation import Grammar

Json = dict[str, Any]

ANY_OBJECT = Grammar("json_schema", '{"type":"object"}')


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
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    json_schema: _JsonSchema | None = None
    schema_: Json | None = field(default=None, name="schema")  # llama.cpp's place for one
    strict: bool | None = None
    value: Json | str | None = None  # TGI's place for a schema or an expression, where huggingface_hub moves them


def schema_grammar(schema: Json, strict: bool) -> Grammar:
    text = _as_text(schema)
    return Grammar("json_schema", text, (text,) if strict else ())


def requested_grammar(
    response_format: Json | None, own: Grammar | None, *others: StructuredOutputs | None
) -> Grammar | None:
    grammars = [] if own is None else [own]
    grammars += [grammar for fields in others if fields is not None for grammar in _grammars_of(fields)]
    if response_format is not None:
        grammars += _from_response_format(response_format)
    if len(set(grammars)) > 1:
        raise ValueError("only one of response_format, structured_outputs and their like may be set")
    return grammars[0] if grammars else None


def _grammars_of(fields: StructuredOutputs) -> list[Grammar]:
    grammars = [ANY_OBJECT] if fields.json_object else []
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
        asked = msgspec.convert(response_format, _ResponseFormat, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"response_format: {error}") from None
    if asked.type == "text":
        return []
    if asked.type == "structural_tag":
        return [Grammar("structural_tag", _as_text(response_format))]
    if asked.value is not None and asked.type != "json_schema":
        return [Grammar("regex" if asked.type == "regex" else "json_schema", _as_text(asked.value))]
    if asked.schema_ is not None and asked.json_schema is None and asked.type != "regex":
        return [schema_grammar(asked.schema_, bool(asked.strict))]
    if asked.type == "json_object":
        return [ANY_OBJECT]
    if asked.type != "json_schema":
        raise ValueError(f"a response_format of type {asked.type} needs a value")
    if asked.json_schema is None or asked.json_schema.schema_ is None:
        raise ValueError("a response_format of type json_schema needs json_schema.schema")
    return [schema_grammar(asked.json_schema.schema_, bool(asked.json_schema.strict or asked.strict))]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
