"""From the arguments of `LLM`, another engine's or our own, to `Settings`. None is ever dropped in silence."""

import difflib
import os
import re
from dataclasses import fields
from typing import Any

import msgspec

from tailrace.api.trtllm_configs import Config, KvCacheConfig
from tailrace.compat import vllm
from tailrace.compat.rules import Json, Meaning
from tailrace.compat.translate import NAMES, RENAMED, reads_object, settle, shape_of, translate
from tailrace.ipc.about import Scope
from tailrace.ipc.settings import ABOUT, Settings

_RENAMED = {alias: name for name, about in ABOUT.items() for alias in about.llm_aliases}
_LISTS = {field.name for field in msgspec.structs.fields(Settings) if field.default_factory is list}


def read_arguments(arguments: Json) -> Settings:
    given = {name: plain(value) for name, value in arguments.items() if value is not None}
    _take_tokenizer_dir(given)
    gpus_per_node = given.pop("gpus_per_node", None)
    for name in given.keys() & vllm.KEYS:
        outer, _, key = vllm.KEYS[name].partition(".")
        given[outer] = given.get(outer, {}) | {key: given.pop(name)}
    meanings = [_translate(name, value) for name, value in given.items()]
    _check_given_once(meanings)
    values = settle(meanings)
    for name in values:
        if Scope.LLM not in ABOUT[name].scope:
            raise ValueError(f"{name} is a setting of `tailrace serve`; an LLM serves no HTTP or gRPC")
    values |= {name: [values[name]] for name in _LISTS & values.keys() if isinstance(values[name], str)}
    try:
        settings = msgspec.convert({"log_stats": False} | values, Settings)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        raise ValueError(f"{found[2]}={values[found[2]]!r}: {found[1]}" if found else str(error)) from None
    if gpus_per_node is not None and gpus_per_node < settings.tensor_parallel_size:
        raise ValueError("gpus_per_node is not supported: ranks are spread evenly over the tasks or hosts")
    return settings


def _take_tokenizer_dir(given: Json) -> None:
    for name in ("postprocess_tokenizer_dir", "_postprocess_tokenizer_dir"):
        folder = given.pop(name, None)
        if folder is not None and folder != given.get("tokenizer", given.get("model")):
            if "tokenizer" in given:
                raise ValueError("postprocess_tokenizer_dir must be the same as tokenizer: workers do both jobs")
            given["tokenizer"] = folder


def _translate(name: str, value: Any) -> Meaning:
    known = [*ABOUT, *_RENAMED, *NAMES]
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.8)
        raise ValueError(f"LLM has no argument {name}" + (f"; did you mean {close[0]}?" if close else ""))
    if name in RENAMED and shape_of(name) == "switch":
        value = bool(value)
    if reads_object(name) and not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict or one of tailrace's classes for it, not {type(value).__name__}")
    try:
        return translate(_RENAMED.get(name, name), value, name)
    except ValueError as error:
        raise ValueError(f"{name}{'' if name in vllm.SECRETS else f'={value!r}'}: {error}") from None


def _check_given_once(meanings: list[Meaning]) -> None:
    seen: Json = {}
    for name, value in (item for meaning in meanings for item in meaning.settings.items()):
        if seen.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice under different names, as {seen[name]!r} and {value!r}")


def plain(value: Any) -> Any:
    """Paths, dtypes, configuration objects and numpy's values as msgpack can hold them."""
    if isinstance(value, KvCacheConfig):  # what is left at its default must not clash with another argument
        value = {it.name: getattr(value, it.name) for it in fields(value) if getattr(value, it.name) != it.default}
    if isinstance(value, Config):
        value = vars(value) | ({"decoding_type": value.decoding_type} if value.decoding_type else {})
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if hasattr(value, "tolist"):  # numpy's numbers
        return value.tolist()
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value
