"""Command-line flags, made from `Settings`. A flag wins over a variable, and a variable over the `--config` file."""

import argparse
import os
import re
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.cli import compat_flags
from tailrace.cli.fields import FIELDS, Field, convert
from tailrace.cli.sources import from_file, from_lmi_variables, from_variables
from tailrace.ipc.settings import Settings

_SHORT = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}
_SEVERAL_WORDS = ("served_model_name", "api_key")  # as in vLLM; other lists take one word a flag


def add_settings(
    parser: argparse.ArgumentParser, without_groups: Collection[str] = (), *, needs_model: bool = True
) -> None:
    about_model = FIELDS["model"].description
    parser.add_argument("model", metavar="MODEL", nargs=None if needs_model else "?", help=about_model)
    if not needs_model:
        parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="settings in YAML, JSON or TOML, or a serving.properties")
    fields = [field for field in FIELDS.values() if field.name != "model" and field.group not in without_groups]
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(field.group for field in fields)}
    for field in fields:
        shown = field.default not in (None, False, msgspec.NODEFAULT)
        text = f"{field.description} (default: {field.default})" if shown else field.description
        groups[field.group].add_argument(*_flags(field.name), default=argparse.SUPPRESS, help=text, **_shape(field))
    for name in compat_flags.NAMES:
        shape: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if compat_flags.is_switch(name) else {}
        parser.add_argument(*_flags(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)
    parser.set_defaults(setting_names={"model", *(field.name for field in fields)})


def read_settings(arguments: argparse.Namespace) -> Settings:
    values = from_lmi_variables(os.environ)
    if arguments.config:
        values |= from_file(arguments.config)
    values |= from_variables(os.environ)
    values = {name: value for name, value in values.items() if name in arguments.setting_names}
    typed = vars(arguments) | {"model": arguments.model or getattr(arguments, "model_flag", None)}
    for name, value in typed.items():
        if value is not None and (name in arguments.setting_names or name in compat_flags.NAMES):
            values |= convert(name, value, _flags(name)[0])
    if "model" not in values:
        raise ValueError("name a MODEL: a name on the Hugging Face hub, or a folder")
    return Settings(**values)


def with_dashes(words: list[str]) -> list[str]:
    """Underscores work as well as dashes."""
    end = words.index("--") if "--" in words else len(words)
    flag = re.compile(r"^--[\w-]+(?==|$)")
    return [flag.sub(lambda match: match[0].replace("_", "-"), word) for word in words[:end]] + words[end:]


def _flags(name: str) -> list[str]:
    return ["--" + name.replace("_", "-"), *_SHORT.get(name, ())]


def _shape(field: Field) -> dict[str, Any]:
    match field.kind:
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.ListType() if field.name in _SEVERAL_WORDS:
            return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
        case inspect.ListType():
            return {"action": "append", "metavar": "TEXT"}
        case inspect.LiteralType():
            return {"metavar": "{" + ",".join(map(str, field.kind.values)) + "}"}
    return {"metavar": "TEXT" if isinstance(field.kind, inspect.StrType) else "N"}
