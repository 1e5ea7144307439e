"""Command-line flags, made from `Settings`. A flag wins over a variable, and a variable over the `--config` file."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.cli import compat_flags
from tailrace.cli.config_file import from_file
from tailrace.cli.fields import FIELDS, convert, kind_of
from tailrace.cli.variables import from_lmi_variables, from_variables, from_vllm_variables
from tailrace.ipc.about import Scope
from tailrace.ipc.lora import adapters_beside, read_lora_modules
from tailrace.ipc.settings import ABOUT, Settings


def add_settings(parser: argparse.ArgumentParser, scope: Scope) -> None:
    needs_model = scope is not Scope.SERVE  # a server may find it in a file or a variable
    parser.add_argument("model", metavar="MODEL", nargs=None if needs_model else "?", help=ABOUT["model"].help)
    if not needs_model:
        parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="settings in YAML, JSON or TOML, or a serving.properties")
    taken = {name: about for name, about in ABOUT.items() if name != "model" and scope in about.scope}
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(it.group for it in taken.values())}
    for name, about in taken.items():
        default = FIELDS[name].default
        text = about.help if default in (None, False, msgspec.NODEFAULT) else f"{about.help} (default: {default})"
        groups[about.group].add_argument(*_flags(name), default=argparse.SUPPRESS, help=text, **_shape(name))
    for name in compat_flags.NAMES:
        shape: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if compat_flags.is_switch(name) else {}
        parser.add_argument(*_flags(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)
    parser.set_defaults(setting_names={"model", *taken})


def read_settings(arguments: argparse.Namespace) -> Settings:
    values = from_vllm_variables(os.environ) | from_lmi_variables(os.environ)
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
    if values.get("enable_lora") and str(arguments.config).endswith(".properties"):
        paths = adapters_beside(Path(arguments.config).parent) | read_lora_modules(values.get("lora_modules", []))
        values["lora_modules"] = [json.dumps({"name": name, "path": path}) for name, path in paths.items()]
    return Settings(**values)


def with_dashes(words: list[str]) -> list[str]:
    """Underscores work as well as dashes."""
    end = words.index("--") if "--" in words else len(words)
    flag = re.compile(r"^--[\w-]+(?==|$)")
    return [flag.sub(lambda match: match[0].replace("_", "-"), word) for word in words[:end]] + words[end:]


def _flags(name: str) -> list[str]:
    short = ABOUT[name].short_flag if name in ABOUT else compat_flags.SHORT_FLAGS.get(name)
    return ["--" + name.replace("_", "-"), *([short] if short else [])]


def _shape(name: str) -> dict[str, Any]:
    match kind := kind_of(name):
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.ListType() if ABOUT[name].takes_many_words:
            return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
        case inspect.ListType():
            return {"action": "append", "metavar": "TEXT"}
        case inspect.DictType():
            return {"metavar": "JSON"}
        case inspect.LiteralType():
            return {"metavar": "{" + ",".join(map(str, kind.values)) + "}"}
    return {"metavar": "TEXT" if isinstance(kind, inspect.StrType) else "N"}
