"""Which dialect a chat template speaks. The template is made to write a call, and each dialect tries to read it back.

Many dialects share `<tool_call>`, so a tag in the source counts only if the template writes no call.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from tailrace.plugins.parser import Content, ToolArguments, ToolCallStart
from tailrace.workers.parsers.dialect import Dialect, new_readers
from tailrace.workers.parsers.dialects.table import DIALECTS
from tailrace.workers.parsers.schema import Json
from tailrace.workers.parsers.syntax import SAMPLE_ID, Syntax
from tailrace.workers.text.jinja import render

_QUESTION, _ANSWER, _NAME = "A probe's question", "A probe's answer", "probe_tide"
_PORT = "Brest"
_ARGUMENTS = {"days": 2, "port": _PORT}
_PROPERTIES = {"days": {"type": "integer", "description": "Days"}, "port": {"type": "string", "description": "Port"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["days"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Tides", "parameters": _PARAMETERS}}]
_WORDS = re.compile(r"\w+")


@dataclass(frozen=True)
class Detected:
    """What one chat template shows."""

    calling: Dialect | None
    reasoning: Dialect | None
    turn: str  # one with a call, as the template writes it; empty unless `calling` has read it
    has_text_arguments: bool  # it writes a call's arguments properly only if they are given as a string
    needs_object_arguments: bool = False  # it fails on a string, or leaves it out

    def syntax_of(self, dialect: Dialect) -> Syntax:
        """The one to force."""
        written = [each for each in dialect.calls if _is_in(each, self.turn)]
        return max(written, key=lambda each: len(each.block), default=dialect.calls[0])

    def adapt_history(self, messages: list[Json]) -> None:
        if self.calling is not None and self.calling.adapt_history is not None:
            self.calling.adapt_history(messages)
        for function in (call["function"] for message in messages for call in message.get("tool_calls") or ()):
            arguments = function["arguments"]
            if self.has_text_arguments and not isinstance(arguments, str):
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            elif self.needs_object_arguments and isinstance(arguments, str):  # a broken call, which the model must see
                function["arguments"] = {} if arguments.strip() in ("", "null") else {"INVALID_JSON": arguments}


@lru_cache(maxsize=8)
def detect(template: str) -> Detected:
    plain = _turn(template, None) + _turn(template, {"content": _ANSWER, "reasoning_content": _ANSWER})
    source = template.replace('\\"', '"')
    reasoning = next((each for each in DIALECTS if _shows_thought(each, source + plain)), None)
    turns = [_turn(template, _calling(arguments)) for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))]
    needs_object = _PORT in turns[0] and _PORT not in turns[1]
    for has_text_arguments, turn in zip((False, True), turns, strict=True):
        as_written = [each for each in DIALECTS if any(_is_in(syntax, turn) for syntax in each.calls)]
        if calling := next((each for each in (*as_written, *DIALECTS) if _reads_back(each, turn, plain)), None):
            return Detected(calling, reasoning, turn, has_text_arguments, needs_object)
    if any(_NAME in turn for turn in turns):
        return Detected(None, reasoning, "", _NAME not in turns[0], needs_object)
    return Detected(next((each for each in DIALECTS if _shows_signs(each, source)), None), reasoning, "", False)


@lru_cache(maxsize=8)
def shows_tools(template: str, *, described: bool = True) -> bool:
    """Whether a tool, with a description or without one, reaches the prompt."""
    function = {"name": _NAME, "parameters": _PARAMETERS} | ({"description": "Tides"} if described else {})
    variables = {"tools": [{"type": "function", "function": function}], "add_generation_prompt": True}
    with suppress(ValueError):
        question = [{"role": "user", "content": _QUESTION}]
        return _NAME in render(template, question, variables | {"bos_token": "", "eos_token": ""}, False)
    return False


def _calling(arguments: Json | str) -> Json:
    call = {"id": SAMPLE_ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"content": "", "tool_calls": [call]}


def _turn(template: str, said: Json | None) -> str:
    """What follows the user's question: the assistant's turn, or with None its opening. Empty if the template fails."""
    messages = [{"role": "user", "content": _QUESTION}, *([{"role": "assistant"} | said] if said else [])]
    variables = {"tools": _TOOLS, "add_generation_prompt": said is None, "bos_token": "", "eos_token": ""}
    with suppress(ValueError):
        _, question, turn = render(template, messages, variables, False).rpartition(_QUESTION)
        return turn if question else ""
    return ""


def _is_in(syntax: Syntax, turn: str) -> bool:
    """Up to the end of the arguments, after which a template may add an id."""
    return syntax.write([(_NAME, _ARGUMENTS)]).removesuffix(syntax.tail + syntax.closing) in turn


def _reads_back(dialect: Dialect, turn: str, plain: str) -> bool:
    """The call must come out whole, and no markup may be left before it but what the template writes in any turn."""
    if _NAME not in turn or all(syntax.trigger and syntax.trigger not in turn for syntax in dialect.calls):
        return False  # saves compiling its patterns
    reader = new_readers(None, dialect, False)[0]()
    reader.start("", _TOOLS)
    parts = [*reader.feed(turn), *reader.finish()]
    if [part for part in parts if isinstance(part, ToolCallStart)] != [ToolCallStart(_NAME)]:
        return False
    before = "".join(part.text for part in parts[: parts.index(ToolCallStart(_NAME))] if isinstance(part, Content))
    with suppress(ValueError):
        arguments = json.loads("".join(part.text for part in parts if isinstance(part, ToolArguments)))
        return arguments == _ARGUMENTS and set(_WORDS.findall(before)) <= {*_WORDS.findall(plain), "think"}
    return False


def _shows_signs(dialect: Dialect, source: str) -> bool:
    return any(all(sign in source for sign in signs) for signs in dialect.signs)


def _shows_thought(dialect: Dialect, text: str) -> bool:
    thought = dialect.thought
    if thought is None:
        return False
    return _shows_signs(dialect, text) if dialect.reader else thought.opening in text or thought.closing in text
