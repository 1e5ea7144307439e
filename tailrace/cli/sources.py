"""Settings from variables and files."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tailrace.cli import compat_flags
from tailrace.cli.fields import FIELDS, convert, suggestion
from tailrace.ipc.textfile import read_text

log = logging.getLogger(__name__)
Entries = list[tuple[str, Any]]  # not a dict, which would hide a key that is given twice

# What Kubernetes injects for a Service whose name begins with ours.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_PORT = re.compile(r"(tcp|udp|sctp)://")
_NOT_SETTINGS = ("TAILRACE_CPU_LEVEL",)  # read by the kernels
_LMI_VARIABLES = {
    "HF_MODEL_ID": "model",
    "TENSOR_PARALLEL_DEGREE": "tensor_parallel_degree",
    "SERVING_JOB_QUEUE_SIZE": "job_queue_size",
}


def from_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in environment.items():
        is_injected = _INJECTED_NAME.search(name) or (name.endswith("_PORT") and _INJECTED_PORT.match(text))
        if name.startswith("TAILRACE_") and text and not is_injected and name not in _NOT_SETTINGS:
            values |= convert(name.removeprefix("TAILRACE_").lower(), text, name)
    return values


def from_lmi_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    """`OPTION_` is not ours alone, so one that looks like no setting is reported without stopping the server."""
    names = _LMI_VARIABLES | {name: name[7:].lower() for name in environment if name.startswith("OPTION_")}
    known = [*FIELDS, *compat_flags.NAMES]
    values: dict[str, Any] = {}
    for variable, name in names.items():
        if not environment.get(variable):
            continue
        if name in known or suggestion(name, known):
            values |= convert(name, environment[variable], variable)
        else:
            log.warning("tailrace: %s is not a setting, and has no effect", variable)
    return values


def from_file(path: str) -> dict[str, Any]:
    text, suffix = read_text(path), Path(path).suffix.lower()
    entries = _properties(text, path) if suffix == ".properties" else _mapping(text, path, suffix)
    values: dict[str, Any] = {}
    seen: dict[str, object] = {}
    for key, value, place in entries:
        name = key.lower().removeprefix("option.").replace("-", "_")
        values |= convert(name, value, f"{place}: {key}")
        if seen.setdefault(name, value) != value:
            raise ValueError(f"{place}: {key} is given twice, with different values")
    return values


def _properties(text: str, path: str) -> Iterator[tuple[str, object, str]]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    for number, line in lines:
        if not line or line.startswith(("#", "!")):
            continue
        while line.endswith("\\"):
            line = line[:-1] + next(lines, (0, ""))[1]
        entry = re.fullmatch(r"([\w.-]+)\s*[=:]\s*(.*)", line)
        if entry is None:
            raise ValueError(f"{path}, line {number}: a line is like option.max_model_len=4096")
        if entry[2]:
            yield entry[1], re.sub(r"\\([:=\\])", r"\1", entry[2]), f"{path}, line {number}"


def _mapping(text: str, path: str, suffix: str) -> Iterator[tuple[str, object, str]]:
    import yaml

    try:
        entries = _READERS.get(suffix, _yaml_entries)(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}".replace('in "<unicode string>", ', "at ")) from None
    if entries is None:
        raise ValueError(f"{path} must map names to values, like `max-model-len: 4096`, or be named *.properties")
    return ((str(key), value, path) for key, value in entries if value not in (None, "", "null", "~"))


def _yaml_entries(text: str) -> Entries | None:
    import yaml

    loader = yaml.BaseLoader(text)  # every scalar stays text, so `revision: 1e10` survives
    root = loader.get_single_node()
    return [] if root is None else loader.construct_pairs(root, True) if isinstance(root, yaml.MappingNode) else None


def _json_entries(text: str) -> Entries | None:
    objects: list[Entries] = []  # the outermost is read last

    def keep(entries: Entries) -> dict[str, Any]:
        objects.append(entries)
        return dict(entries)

    return objects[-1] if isinstance(json.loads(text, object_pairs_hook=keep), dict) else None


def _toml_entries(text: str) -> Entries | None:
    import tomllib

    return list(tomllib.loads(text).items())


_READERS = {".json": _json_entries, ".toml": _toml_entries}
