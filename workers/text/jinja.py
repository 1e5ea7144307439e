"""Chat templates, rendered as transformers renders them. A template comes with a model, so it runs in a sandbox."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

from tailrace.workers.preparing import pause

# Marks where the final message ends. Its last character shows whether the template trims messages.
_END_MARK = "\ue000end of the final message\ue000 "
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})


def find_templates(folder: str, config: Mapping[str, Any], override: str | None) -> dict[str, str]:
    """Template sources by name; the usual one is "default"."""
    if override is not None:
        return {"default": _read_override(override)}
    files = {path.stem: path for path in Path(folder, "additional_chat_templates").glob("*.jinja")}
    files["default"] = Path(folder, "chat_template.jinja")
    if found := {name: path.read_text("utf-8") for name, path in files.items() if path.is_file()}:
        return found
    inline = config.get("chat_template")
    if inline is None and (of_processor := Path(folder, "chat_template.json")).is_file():
        inline = json.loads(of_processor.read_bytes())["chat_template"]
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    return {"default": inline} if isinstance(inline, str) else dict(inline or {})


def _read_override(file_or_source: str) -> str:
    if os.path.isfile(file_or_source):
        source = Path(file_or_source).read_text("utf-8")
    elif "{" in file_or_source:
        source = file_or_source
    else:
        raise ValueError(f"the chat template {file_or_source!r} is neither a file nor a Jinja template")
    _compile(source)  # a mistake in it should show at start-up
    return source


def render(
    source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], continue_final_message: bool
) -> str:
    if not messages:
        raise ValueError("messages is empty")
    chat = [_for_template(message) for message in messages]
    if continue_final_message:
        chat[-1]["content"] = _with_end_mark(chat[-1].get("content"))
    template = _compile(source)
    try:
        text = template.render(variables, messages=chat)
    except Exception as error:  # a template is a program, and can fail in any way on messages that it doesn't expect
        raise ValueError(f"the chat template failed on these messages: {error}") from error
    return _cut_at_end_mark(text) if continue_final_message else text


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is present, and disagree on what reasoning is called."""
    pause()
    fields = {key: value for key, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name], "reasoning": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def _with_end_mark(content: str | list[dict[str, Any]] | None) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content + _END_MARK
    for index, part in reversed(list(enumerate(content or []))):
        if content and "text" in part:
            return [*content[:index], {**part, "text": part["text"] + _END_MARK}, *content[index + 1 :]]
    raise ValueError("continue_final_message is set, but the final message has no text")


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise ValueError("continue_final_message is set, but the chat template leaves the final message out")
    return before if after.startswith(" ") else before.rstrip()


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Pauses wherever a template looks into a value, as each round of a loop over the messages does.

    `message.role` and `loop.first` are most of a template's work, and need none of the sandbox's slow checks.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        pause()
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        pause()
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        return super().getitem(obj, argument)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template has a mistake on line {error.lineno}: {error.message}") from None
