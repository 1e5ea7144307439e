"""For a `tool_choice` that demands a call: a grammar that makes any model write bare JSON, and its reader."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tailrace.ipc.generation import Grammar
from tailrace.workers.parsers.json_calls import JsonCallReader
from tailrace.workers.parsers.reader import Reading

Json = dict[str, Any]

# Each can admit a property that `properties` does not list.
_OPENERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "$ref"}
_OPENERS |= {"allOf", "anyOf", "oneOf", "if", "dependentRequired", "dependentSchemas"}


class ForcedCallParser(JsonCallReader):
    kind = "tool"

    def read(self) -> Reading[None]:
        if (yield from self.read_calls()) and not "".join(self.held).strip():
            yield from self.span()
            if not (yield from self.peek()):
                return
        yield from self.pass_the_rest()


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
    return Grammar("json_schema", msgspec.json.encode({"$defs": definitions, **schema}).decode())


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
