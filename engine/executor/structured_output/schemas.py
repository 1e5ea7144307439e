"""Rewrites the JSON schemas that libraries write into ones that llguidance compiles.

A rewrite either admits only values that the original admits, or leaves a note of what is no longer enforced. This
compiles parts of a client's schema, so it runs only in the trial process.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from llguidance import LLMatcher, LLTokenizer

Json = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_APPLICATORS = {"anyOf", "oneOf", "allOf", "$ref", "if", "dependentSchemas"}
# They constrain nothing, but llguidance takes any keyword beside a recursive $ref for a constraint, and gives up.
_ANNOTATIONS = {"deprecated", "discriminator", "example", "markdownDescription", "nullable", "propertyOrdering"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LARGEST = 2**53 - 1
_DRAFT = re.compile(
    r"http://json-schema\.org/draft-0[467]/schema#?|https://json-schema\.org/draft/20(19-09|20-12)/schema"
)
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_RESPELLED = {"[^]": r"[\s\S]", r"\Z": "$"}  # JavaScript's any character, and Python's end of the text


def make_enforceable(schema: Any) -> list[str]:
    """Changes the schema in place. It returns notes of what it gave up; llguidance's warnings tell of the rest."""
    if not isinstance(schema, dict):
        return []
    notes: list[str] = []
    for node in _subschemas(schema):
        _tidy(node)
        _narrow_bounds(node)
        _require_tag(node, schema)
        _list_property_names(node, schema)
        notes += _relax_pattern(node) + _relax_pattern_properties(node) + _relax_multiple_of(node)
    if isinstance(options := schema.get("x-guidance", {}), dict):
        schema["x-guidance"] = options | {"lenient": True}  # a keyword that it lacks is then a warning
    return notes


def _subschemas(root: Json) -> Iterator[Json]:
    """Each once, and before its own subschemas are looked up, so the caller may change those."""
    waiting: list[Any] = [root]
    seen = {}  # it holds each node too, so that no other can take its id
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        waiting += [_target(node, root), *(node.get(keyword) for keyword in _ONE_SCHEMA)]
        for keyword in (*_LISTS_OF_SCHEMAS, *_MAPS_OF_SCHEMAS):
            value = node.get(keyword)
            if isinstance(value, list if keyword in _LISTS_OF_SCHEMAS else dict):
                waiting += value.values() if isinstance(value, dict) else value


def _target(node: Any, root: Json) -> Any:
    """What the node refers to within this schema, or else the node."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return root if reference == "#" else node
    found: Any = root
    try:
        for step in unquote(reference[2:]).split("/"):
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return node
    return found


def _tidy(node: Json) -> None:
    for keyword, value in list(node.items()):
        if _says_nothing(keyword, value):
            del node[keyword]
        elif value == [] and keyword in (*_MAPS_OF_SCHEMAS, "additionalProperties"):  # PHP's empty map
            node[keyword] = {}
        elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            node[keyword] = int(value)
        elif keyword == "$ref" and isinstance(value, str):  # names of generic classes have brackets and spaces
            node[keyword] = quote(value, safe="#/$%:~@!&'()*+,;=?")
        elif keyword == "type" and isinstance(value, str):  # Gemini's are in capitals
            node[keyword] = value.lower()
    if node.get("not") in ({}, True):  # zod's "never", which it writes beside each optional type
        del node["not"]
        node["allOf"] = [False]
    if "unevaluatedProperties" in node and not node.keys() & _APPLICATORS:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))


def _says_nothing(keyword: str, value: Any) -> bool:
    match keyword, value:
        case "const", _:
            return False
        case (_, None) | ("uniqueItems", False) | ("required", bool()):
            return True
        case "$schema", _:  # llguidance would look for any other in a registry
            return not _DRAFT.fullmatch(str(value))
        case "format", str():  # JSON Schema makes a format that a validator does not know an annotation
            return _has_fault({"type": "string", "format": value})
    return keyword in _ANNOTATIONS or (
        keyword.startswith("x-") and not isinstance(value, dict)
    )  # a $ref may lead there


def _narrow_bounds(node: Json) -> None:
    """llguidance fails on the bounds that Java's and Rust's generators give every long and double."""
    bounds = {key: node[key] for key in _BOUNDS if type(node.get(key)) in (int, float)}
    if any(abs(bound) > _LARGEST for bound in bounds.values()) and _has_fault(
        {"type": node.get("type", "number"), **bounds}
    ):
        for key, bound in bounds.items():
            node[key] = max(bound, -_LARGEST) if key in _BOUNDS[:2] else min(bound, _LARGEST)


def _require_tag(node: Json, root: Json) -> None:
    """A `oneOf` of objects that differ in a constant property is an `anyOf`, once each must have that property."""
    listed = node.get("oneOf")
    if not isinstance(listed, list) or not listed or "anyOf" in node:
        return
    branches = [_target(branch, root) for branch in listed]
    if not all(isinstance(each, dict) and isinstance(each.get("properties"), dict) for each in branches):
        return
    for name in branches[0]["properties"]:
        tags = [_constants(_target(branch["properties"].get(name), root)) for branch in branches]
        spelled = [json.dumps(value) for values in tags for value in values]
        if all(tags) and len(set(spelled)) == len(spelled):
            for branch in branches:
                required = branch.get("required")
                branch["required"] = [*required, name] if isinstance(required, list) else [name]
                branch["type"] = "object"
            node["anyOf"] = node.pop("oneOf")
            return


def _constants(node: Any) -> list[Any]:
    values = ([node["const"]] if "const" in node else node.get("enum")) if isinstance(node, dict) else None
    return values if isinstance(values, list) else []


def _list_property_names(node: Json, root: Json) -> None:
    """llguidance lacks `propertyNames`, but the usual ones can be said with the keywords that it has."""
    names = _target(node.get("propertyNames"), root)
    if not isinstance(names, dict):
        return
    rules = {key: value for key, value in names.items() if not _says_nothing(key, value)}
    keywords = rules.keys() - {"type", "title", "description"}
    if keywords and (node.get("properties") or node.get("patternProperties")):
        return
    values = node.get("additionalProperties", True)
    if keywords in ({"enum"}, {"const"}):
        listed = [name for name in _constants(rules) if isinstance(name, str)]
        node |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
    elif isinstance(rules.get("pattern"), str):
        node |= {"patternProperties": {rules["pattern"]: values}, "additionalProperties": False}
    if keywords in (set(), {"enum"}, {"const"}, {"pattern"}):  # else it stays, and llguidance warns of it
        del node["propertyNames"]


def _relax_pattern(node: Json) -> list[str]:
    pattern = node.get("pattern")
    if not isinstance(pattern, str) or _compiles(pattern):
        return []
    tokens = [_RESPELLED.get(token, token) for token in _PATTERN_TOKEN.findall(pattern)]
    node["pattern"] = "".join(tokens)
    if _compiles(node["pattern"]):
        return []
    node["pattern"] = "".join(_without_assertions(tokens))
    if _compiles(node["pattern"]):
        return [f"look-around in the pattern /{pattern}/"]
    try:
        re.compile(node["pattern"])
    except (re.error, OverflowError):  # it is no regular expression at all, and llguidance will say why
        node["pattern"] = pattern
        return []
    del node["pattern"]
    return [f"the pattern /{pattern}/"]


def _without_assertions(tokens: list[str]) -> Iterator[str]:
    """An assertion only narrows what a pattern matches, so all that matched before still does."""
    depth = 0  # of parentheses, within an assertion
    for token in tokens:
        if depth or token in _LOOK_AROUND:
            depth += (token[0] == "(") - (token == ")")
            yield "" if depth else "(?:)"
        elif token not in (r"\b", r"\B"):
            yield token
    yield "(" * depth  # an assertion that is never closed stays a mistake


def _relax_pattern_properties(node: Json) -> list[str]:
    patterns, listed = node.get("patternProperties"), node.get("properties", {})
    if not isinstance(patterns, dict) or not isinstance(listed, dict):
        return []
    if _has_fault({"type": "object", "patternProperties": dict.fromkeys(patterns, True)}):
        del node["patternProperties"]
        node["additionalProperties"] = {"anyOf": [*patterns.values(), node.get("additionalProperties", True)]}
        return [f"patternProperties {', '.join(f'/{pattern}/' for pattern in patterns)}"]
    # Where a pattern matches only listed names, llguidance allows a comma for one more, and then finds no name.
    for pattern in list(patterns) if listed else ():
        others = {"properties": dict.fromkeys(listed, False), "patternProperties": {pattern: True}}
        if not _begins({"type": "object", **others, "additionalProperties": False}, '{"'):
            values = patterns.pop(pattern)
            for name in listed:
                if _begins({"type": "string", "pattern": pattern}, json.dumps(name, ensure_ascii=False)):
                    listed[name] = {"allOf": [listed[name], values]}
    return []


def _relax_multiple_of(node: Json) -> list[str]:
    step = node.get("multipleOf")
    if isinstance(step, int | float) and step > 0 and _has_fault({"type": "number", "multipleOf": step}):
        return [f"multipleOf {node.pop('multipleOf')}"]
    return []


def _compiles(pattern: str) -> bool:
    return not _has_fault({"type": "string", "pattern": pattern})


def _has_fault(schema: Json) -> bool:
    return bool(LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)))


def _begins(schema: Json, text: str) -> bool:
    """Whether some value of the schema begins with this text."""
    matcher = LLMatcher(_bytes_as_tokens(), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    return matcher.consume_tokens(list(text.encode()))


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
