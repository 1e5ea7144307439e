"""What the ranks hold an output to, in the model's dialect: forced calls, a format, and the reasoning before them."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec import structs

from tailrace.ipc import structural_tags as formats
from tailrace.ipc.generation import Grammar, Sampling, Thinking
from tailrace.ipc.structural_tags import ConstString, Format, JsonSchema, Or, Regex, Sequence, StructuralTag, Tag
from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.dialects.styles import expand_styles
from tailrace.workers.parsers.markup import FIELDS
from tailrace.workers.parsers.notations.rules import Rules, closed, one_of
from tailrace.workers.parsers.schema import Json, Schema
from tailrace.workers.parsers.syntax import Syntax

log = logging.getLogger(__name__)

_FORCED_FIELDS = {"$id": Regex("[A-Za-z0-9]{9}"), "$index": Regex("[0-9]{1,4}")}
_LINE_BREAKS = formats.Repeat(ConstString("\n"), 0, 3)


@dataclass(frozen=True)
class AllowedCalls:
    """For a grammar. Unless they are forced, the model may instead answer in the request's format."""

    syntax: Syntax
    tools: list[Json]
    several: bool
    is_forced: bool


def constrain(
    sampling: Sampling,
    reasoning: Dialect | None,
    prompt: str,
    prefill: str = "",
    calls: AllowedCalls | None = None,
    max_reasoning_tokens: int | None = None,
) -> Sampling:
    """`sampling`, with the whole grammar and with what the ranks must know of the reasoning."""
    thought = reasoning.thought if reasoning is not None else None
    if thought is None and max_reasoning_tokens is not None:
        raise ValueError("reasoning_max_tokens needs a --reasoning-parser with an opening and a closing tag")
    before_answer = thought.before_answer if thought is not None and not prefill else ""
    answer = sampling.grammar and expand_styles(sampling.grammar)
    grammar = _grammar(answer, calls, before_answer, thought is not None and not thought.before_answer)
    if thought is None or thought.is_over(prompt, prefill) or (grammar is None and max_reasoning_tokens is None):
        return structs.replace(sampling, grammar=grammar)
    thinking = Thinking(thought.opening, thought.closing, thought.is_open(prompt, prefill), max_reasoning_tokens)
    return structs.replace(sampling, grammar=grammar, thinking=thinking)


def _grammar(
    answer: Grammar | None, calls: AllowedCalls | None, before_answer: str, follows_tag: bool
) -> Grammar | None:
    if calls is None and (answer is None or not before_answer or answer.kind == "structural_tag"):
        return answer
    if calls is not None and calls.is_forced:
        answer = None  # a format governs text, and there will be none
    rules = Rules()
    try:
        alternatives = [] if calls is None else [_block(calls, rules)]
        alternatives += [] if answer is None else [Sequence([ConstString(before_answer), _as_format(answer)])]
    except RecursionError:
        raise ValueError("a schema is nested too deeply") from None
    # Models leave an empty line after their reasoning, and only then choose between a call and an answer.
    has_layout = follows_tag and (answer is None or answer.kind == "json_schema")
    turn = Sequence([_LINE_BREAKS, Or(alternatives)]) if has_layout else Or(alternatives)
    strict = [_encode(Schema.of_tool(tool).node) for tool in (calls.tools if calls else ()) if _is_strict(tool)]
    strict += answer.strict_schemas if answer else ()
    return Grammar("structural_tag", _encode(StructuralTag(turn, rules.definitions)), tuple(strict))


def _block(calls: AllowedCalls, rules: Rules) -> Format:
    syntax = calls.syntax
    call = Or([_call(syntax, tool, rules) for tool in calls.tools])

    def repeated(content: Format) -> Format:
        if syntax.separator is None or not calls.several:
            return content
        return rules.separated(content, syntax.separator, least=1)

    if syntax.shares_block:
        return Tag(syntax.opening, repeated(call), syntax.closing)
    return repeated(Tag(syntax.opening, call, syntax.closing))


def _call(syntax: Syntax, tool: Json, rules: Rules) -> Format:
    name, schema = tool["function"]["name"], Schema.of_tool(tool)
    if syntax.is_object and syntax.trigger is None:
        return _object_call(syntax, name, schema)
    if not syntax.is_object and not re.fullmatch(FIELDS["name"], name):
        raise ValueError(f"this model's tool calls cannot name {name[:100]!r}: use letters, digits, '_' and '-'")
    arguments = syntax.notation.grammar(schema, rules, syntax.endings)
    if unenforced := ", ".join(sorted(rules.unenforced)):
        problem = f"in this model's tool calls, {unenforced} cannot be enforced"
        if _is_strict(tool):
            raise ValueError(f"{problem} for the tool {name[:100]!r}, which is strict")
        log.warning("%s", problem)
        rules.unenforced.clear()
    spelled = _encode(name)[1:-1] if syntax.is_object else name
    return Sequence([*_head(syntax, spelled), arguments, ConstString(syntax.tail)])


def _head(syntax: Syntax, name: str) -> Iterator[Format]:
    for piece in re.split(r"(\$\w+)", syntax.head):
        yield _FORCED_FIELDS.get(piece) or ConstString(name if piece == "$name" else piece)


def _object_call(syntax: Syntax, name: str, schema: Schema) -> Format:
    """No tag sets this call apart from a JSON answer, and llguidance can follow both at once only if both are JSON."""
    _, key = msgspec.json.decode(syntax.call.replace("$arguments", "{}"))
    arguments = schema.standalone({"type": "object"} | closed(schema.node))
    definitions = arguments.pop("$defs", {})
    properties = {"name": {"const": name}, key: arguments}
    call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return JsonSchema(call | {"$defs": definitions})


def _as_format(grammar: Grammar) -> Format:
    match grammar.kind:
        case "json_schema":
            return JsonSchema(msgspec.json.decode(grammar.text, type=Json | bool))
        case "regex":
            return Regex(grammar.text)
        case "choice":
            return one_of(msgspec.json.decode(grammar.text, type=list[str]))
    return formats.NestedGrammar(grammar.text)


def _is_strict(tool: Json) -> bool:
    return bool(tool["function"].get("strict"))


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
