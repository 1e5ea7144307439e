"""The tools of a Responses request. The model sees each as a function, and its calls are translated back."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from tailrace.workers.chat.conversation import Json, function_tool

# Codex offers these unasked. OpenAI's servers would run them, so here the model is simply not told of them.
_LEFT_OUT = ("web_search", "tool_search")
_INPUT_OPENS = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING = 64
# A high surrogate is taken only together with what follows it, which is normally its other half.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[^"\\]{4}|\\u[^"\\]{4}(?:\\u[^"\\]{4}|(?=[^\\]|\\[^u])))*+', re.DOTALL
)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


class _Grammar(Struct):
    syntax: str | None = None
    definition: str | None = None


class Tool(Struct):
    """The fields of every type of tool that is read."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[Tool]" = []  # of a namespace

    @property
    def is_left_out(self) -> bool:
        return self.type.startswith(_LEFT_OUT)


@dataclass(frozen=True)
class Callee:
    """What the client calls the tool that the model knows by `joined_name`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, not JSON


def joined_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """A request's tools as functions for the chat template, and the way back from their names."""

    def __init__(self, tools: list[Tool]) -> None:
        self.functions: list[Json] = []
        self.callees: dict[str, Callee] = {}
        for tool in tools:
            if tool.type == "namespace":
                for member in tool.tools:
                    self._add(member, tool.name)
            elif not tool.is_left_out:
                self._add(tool, None)

    def _add(self, tool: Tool, namespace: str | None) -> None:
        if tool.type not in ("function", "custom"):
            raise ValueError(f"tools of type {tool.type[:100]!r} are not supported: this server runs no tools")
        if not tool.name:
            raise ValueError(f"a tool of type {tool.type!r} has no name; here it stands beside the type")
        name, callee = joined_name(namespace, tool.name), Callee(tool.name, namespace, tool.type == "custom")
        if self.callees.setdefault(name, callee) != callee:
            raise ValueError(f"two different tools would both be named {name[:100]!r} in the prompt")
        parameters = _free_text(tool.format) if callee.is_custom else tool.parameters
        self.functions.append(function_tool(name, tool.description, parameters, tool.strict))


def _free_text(grammar: _Grammar | None) -> Json:
    text = {"type": "string"}
    if grammar is not None and grammar.definition:
        text["description"] = f"It must follow this {grammar.syntax or 'formal'} grammar:\n{grammar.definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


class CustomInput:
    """Takes a custom tool's free text out of `{"input": "..."}` as it arrives.

    If the model wraps it otherwise, the text is the one string in the arguments, or else all of them, and comes last.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = False

    @property
    def is_unclosed(self) -> bool:
        """The text has begun, and no quote has ended it."""
        return self._has_opened and '"' not in self._unread

    def feed(self, text: str) -> str:
        self._unread += text
        if not self._has_opened:
            if not (opening := _INPUT_OPENS.match(self._unread, 0, _MAX_OPENING)):
                return ""
            self._has_opened, self._unread = True, self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        return _unescaped(whole[0])

    def finish(self, is_cut: bool) -> str:
        rest = self._unread
        if self._has_opened:
            if is_cut or parse_object('{"input": "' + rest) is not None:
                return ""
            # The quote at which reading stopped was the text's own, and the model failed to escape it.
            return _unescaped(rest.rstrip().removesuffix("}").rstrip().removesuffix('"'))
        arguments = parse_object(rest) or {}
        texts = [value for value in arguments.values() if isinstance(value, str)]
        text = texts[0] if len(texts) == 1 else arguments.get("input")
        return text if isinstance(text, str) else rest


def parse_object(text: str) -> Json | None:
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None


def _unescaped(text: str) -> str:
    """An escape that JSON lacks stays as it was written, and half of a surrogate pair becomes a question mark."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"').encode(errors="replace").decode(), text)
