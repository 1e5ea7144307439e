"""Settings from the `--config` file: YAML, JSON, TOML, or LMI's `serving.properties`."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tailrace.cli.entries import Entry, is_switch, is_unset, takes_object
from tailrace.cli.fields import truth
from tailrace.ipc.textfile import read_text

Entries = list[tuple[str, Any]]  # not a dict, which would hide a key that is given twice

_BACKSLASH = re.compile(r"(\\(?:[\\:=#! ]|u[0-9a-fA-F]{4}|$))|\\", re.MULTILINE)  # the group matches an escape
# Before another setting, this is a space that Java has escaped. As a continuation, it would swallow that setting.
_LAST_ESCAPED_SPACE = re.compile(r"(?<!\\)((?:\\\\)*)\\ (?=\s*\n[\w.-]+ *[=:]|\s*\Z)")
# 1e6 is a number in JSON and YAML 1.2, but not to PyYAML.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _YamlLoader(yaml.BaseLoader, yaml.resolver.Resolver):
    """Every scalar but null stays text until its setting's type is known, so `revision: 0123` keeps its digits."""


_YamlLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)
# Nothing declares the types of the keys within an object, such as a template's variables, so there YAML's own apply.
_YamlLoader.add_constructor("tag:yaml.org,2002:map", lambda _, node: yaml.SafeLoader("").construct_document(node))
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("+-.0123456789"))


def from_file(path: str) -> list[Entry]:
    text, suffix = read_text(path), Path(path).suffix.lower()
    found = _properties(text, path) if suffix == ".properties" else _mapping(text, path, suffix)
    entries: dict[str, Entry] = {}
    for key, value, where in found:
        name = _name_of(key)
        if is_unset(name, value):
            continue
        if name.startswith("no_") and is_switch(switch := name.removeprefix("no_")):  # vLLM's way to turn one off
            try:
                if not truth(value):
                    continue
            except ValueError as error:
                raise ValueError(f"{where}: {key} is {value!r}: {error}") from None
            name, value = switch, False
        if name in entries and entries[name].value != value:
            raise ValueError(f"{where}: {key} is given twice, with different values")
        entries[name] = Entry(name, value, key, f"{where}: ")
    return list(entries.values())


def _name_of(key: str) -> str:
    """The keys within an object keep their capitals."""
    name = re.sub(r"(?i)^option\.", "", key).replace("-", "_")
    outer, dot, inner = name.partition(".")
    return outer.lower() + dot + inner if takes_object(outer.lower()) else name.lower()


def _properties(text: str, path: str) -> Iterator[tuple[str, object, str]]:
    r"""Unlike in Java, spaces at a line's end do not count, and the backslashes of `C:\models\new` are kept."""
    import javaproperties  # late, since it imports Python's HTTP and XML libraries, which would slow every launch

    text = "\n".join(map(str.strip, _LAST_ESCAPED_SPACE.sub(r"\1\\u0020", text).split("\n")))
    number = 1
    for entry in javaproperties.parse(_BACKSLASH.sub(lambda found: found[1] or r"\\", text)):
        if isinstance(entry, javaproperties.KeyValue):
            if not entry.key or not {"=", ":"} & set(entry.source):
                raise ValueError(f"{path}, line {number}: a line is like option.max_model_len=4096")
            yield entry.key.strip(), entry.value, f"{path}, line {number}"
        number += entry.source.count("\n")


def _mapping(text: str, path: str, suffix: str) -> Iterator[tuple[str, object, str]]:
    read = {".json": _json_entries, ".toml": _toml_entries}.get(suffix, _yaml_entries)
    try:
        entries = read(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}".replace('in "<unicode string>", ', "at ")) from None
    if entries is None:
        raise ValueError(f"{path} must map names to values, like `max-model-len: 4096`, or be named *.properties")
    return ((str(key), value, path) for key, value in entries)


def _yaml_entries(text: str) -> Entries | None:
    loader = _YamlLoader(text)
    root = loader.get_single_node()
    return [] if root is None else loader.construct_pairs(root, True) if isinstance(root, yaml.MappingNode) else None


def _json_entries(text: str) -> Entries | None:
    objects: list[Entries] = []  # the outermost is read last

    def keep(entries: Entries) -> dict[str, Any]:
        objects.append(entries)
        return dict(entries)

    return objects[-1] if isinstance(json.loads(text, object_pairs_hook=keep), dict) else None


def _toml_entries(text: str) -> Entries | None:
    return list(tomllib.loads(text).items())
