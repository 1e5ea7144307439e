"""One setting's value, from text or a file's scalar to its type, wherever it came from."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from tailrace.cli import compat_flags
from tailrace.ipc.settings import ABOUT, Settings

_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM: 8k is 8000, and 8K is 8192
FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def kind_of(name: str) -> inspect.Type:
    """The type of a setting's value when it is not None."""
    kind = inspect.type_info(FIELDS[name].type)
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def convert(name: str, value: object, source: str) -> dict[str, Any]:
    """The settings that `name = value` comes to. `source` says where it was written, for errors."""
    if name not in FIELDS and name not in compat_flags.NAMES:
        raise ValueError(f"{source} is not a setting{suggestion(name, [*FIELDS, *compat_flags.NAMES])}")
    try:
        if compat_flags.is_switch(name):
            value = _truth(value)
        return {ours: _typed(ours, given) for ours, given in compat_flags.translate(name, value).items()}
    except ValueError as error:
        shown = "" if name in ABOUT and ABOUT[name].is_secret else f" is {value!r}"
        raise ValueError(f"{source}{shown}: {str(error).replace('Expected', 'expected')}") from None


def is_unset(name: str, value: object) -> bool:
    """Templates leave variables and keys empty. An empty guard is more likely a secret that failed to arrive."""
    return value in (None, "") and not (name in ABOUT and ABOUT[name].is_guard)


def suggestion(wrong: str, names: Iterable[str]) -> str:
    if advice := compat_flags.instead_of(wrong):
        return f": {advice}"
    close = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _typed(name: str, value: object) -> object:
    match kind_of(name), value:
        case inspect.BoolType(), str():
            value = _truth(value)
        case inspect.IntType(), str(text) if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
            value = int(float(short[1]) * _MULTIPLES[short[2]])
        case inspect.IntType() | inspect.FloatType() as kind, str(text):
            with suppress(ValueError):  # Python reads YAML's 4_096 and .9, where msgspec takes only JSON's spellings
                value = int(text) if isinstance(kind, inspect.IntType) else float(text)
        case inspect.ListType(), None | [] | [None] if ABOUT[name].is_guard:
            value = [""]  # which `check` refuses, unless a later source gives a value
        case inspect.ListType(), str(text):
            value = [item.strip() for item in text.split(",")]
        case inspect.ListType(), _:
            value = [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
        case inspect.DictType(), str(text) if text.lstrip().startswith("{"):
            value = msgspec.json.decode(text)
        case inspect.DictType(), str(text):  # the older spelling, as in image=4,video=0
            value = dict(item.strip().partition("=")[::2] for item in text.split(","))
        case inspect.StrType(), int() | float():
            value = str(value)
        case inspect.LiteralType(values=choices), str(text):
            value = text.lower()
            if value not in choices:
                raise ValueError(f"it must be one of {', '.join(map(str, choices))}")
    return msgspec.convert(value, FIELDS[name].type, strict=False)


def _truth(value: object) -> bool:
    """YAML's words, such as `yes` and `off`, and also 1 and 0."""
    word = str(value).lower()
    try:
        return msgspec.convert(yaml.SafeLoader.bool_values.get(word, word), bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError("it must be true or false") from None
