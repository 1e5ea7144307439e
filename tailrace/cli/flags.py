"""Command-line flags, made from `Settings`. A flag wins over a variable, and a variable over the `--config` file."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.cli.config_file import from_file
from tailrace.cli.entries import Entry, read_entries, takes_object
from tailrace.cli.fields import FIELDS, kind_of
from tailrace.cli.variables import from_lmi_variables, from_variables, from_vllm_variables
from tailrace.cli.words import add_word
from tailrace.compat import vllm
from tailrace.compat.translate import FLAGS, settle, shape_of
from tailrace.ipc.about import Scope, flag_of
from tailrace.ipc.lora import adapters_beside, read_lora_modules
from tailrace.ipc.settings import ABOUT, Settings

_KEY_FLAG = "--key-of-object"  # argparse knows whole flags only, so every dotted one is rewritten to this
_LONG_FLAG = re.compile(r"^--[\w-]+(?=[=.]|$)")
_DOTTED_FLAG = re.compile(r"(--?[\w-]+)((?:\.[\w-]+)+)(\+?)(?:=(.*))?", re.DOTALL)
_BY_SHORT_FLAG = {flag: name for name, flag in vllm.SHORT_FLAGS.items()}
_FOREIGN_SHAPES: dict[str | None, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "words": {"nargs": "+"},
}


def add_settings(parser: argparse.ArgumentParser, scope: Scope) -> None:
    add_word(parser, "model", "MODEL", ABOUT["model"].help, "--model")
    parser.add_argument("--config", metavar="FILE", help="settings in YAML, JSON or TOML, or a serving.properties")
    taken = {name: about for name, about in ABOUT.items() if name != "model" and scope in about.scope}
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(it.group for it in taken.values())}
    for name, about in taken.items():
        default = FIELDS[name].default
        text = about.help if default in (None, False, msgspec.NODEFAULT) else f"{about.help} (default: {default})"
        groups[about.group].add_argument(*_flags(name), default=argparse.SUPPRESS, help=text, **_shape(name))
    hidden = parser.add_argument_group()
    for name in FLAGS:
        shape = _FOREIGN_SHAPES.get(shape_of(name), {})
        hidden.add_argument(*_flags(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)
    hidden.add_argument(_KEY_FLAG, dest="keys", action="append", default=[], help=argparse.SUPPRESS)
    parser.set_defaults(setting_names={"model", *taken})


def from_flags(arguments: argparse.Namespace) -> list[Entry]:
    given, names = vars(arguments), {*arguments.setting_names, *FLAGS}
    entries = [
        Entry(name, value, flag_of(name)) for name, value in given.items() if name in names and value is not None
    ]
    for name, path, value in map(json.loads, arguments.keys):
        entries.append(Entry(name + path, value, flag_of(name) + path))
    return entries


def read_settings(arguments: argparse.Namespace) -> Settings:
    in_file = from_file(arguments.config) if arguments.config else []
    shared = from_vllm_variables(os.environ), from_lmi_variables(os.environ), in_file, from_variables(os.environ)
    values = settle(map(read_entries, (*shared, from_flags(arguments))))
    values = {name: value for name, value in values.items() if name in arguments.setting_names}
    if "model" not in values:
        lists = [flag_of(name) for name in ABOUT if ABOUT[name].takes_many_words and name in arguments]
        advice = f"; put it before {lists[0]}, which takes all the words that follow it" if lists else ""
        raise ValueError(f"name a MODEL: a name on the Hugging Face hub, or a folder{advice}")
    if values.get("enable_lora") and str(arguments.config).endswith(".properties"):
        paths = adapters_beside(Path(arguments.config).parent) | read_lora_modules(values.get("lora_modules", []))
        values["lora_modules"] = [json.dumps({"name": name, "path": path}) for name, path in paths.items()]
    return Settings(**values)


def normalized(words: list[str]) -> list[str]:
    """Underscores work as well as dashes. As in vLLM, `--a.b V` sets one key of an object, and `--a.b+ X,Y` a list."""
    end = words.index("--") if "--" in words else len(words)
    rest, done = iter(words[:end]), []
    for word in rest:
        word = _LONG_FLAG.sub(lambda found: flag_of(found[0][2:]), word)
        dotted = _DOTTED_FLAG.fullmatch(word)
        name = _BY_SHORT_FLAG.get(dotted[1], dotted[1].removeprefix("--").replace("-", "_")) if dotted else ""
        if not (dotted and takes_object(name)):
            done.append(word)
        elif (text := next(rest, "--") if dotted[4] is None else dotted[4]).startswith("--"):
            raise ValueError(f"{word} needs a value")
        else:
            value = text.split(",") if dotted[3] else text
            done.append(f"{_KEY_FLAG}={json.dumps([name, dotted[2].replace('-', '_'), value])}")
    return done + words[end:]


def _flags(name: str) -> list[str]:
    short = ABOUT[name].short_flag if name in ABOUT else vllm.SHORT_FLAGS.get(name)
    return [flag_of(name), *([short] if short else [])]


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
