"""One setting's value, from text or a file's scalar to its type, wherever it came from."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.cli import compat_flags
from tailrace.ipc.settings import Settings

_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


@dataclass(frozen=True)
class Field:
    name: str
    group: str
    description: str
    default: object
    annotation: Any
    kind: inspect.Type  # apart from None


def _describe(info: msgspec.structs.FieldInfo) -> Field:
    described = inspect.type_info(info.type)
    assert isinstance(described, inspect.Metadata) and described.extra_json_schema
    kind = described.type.types[0] if isinstance(described.type, inspect.UnionType) else described.type
    about = described.extra_json_schema
    return Field(info.name, about["title"], about["description"], info.default, info.type, kind)


FIELDS = {info.name: _describe(info) for info in msgspec.structs.fields(Settings)}


def convert(name: str, value: object, source: str) -> dict[str, Any]:
    """The settings that `name = value` comes to. `source` says where it was written, for errors."""
    if name not in FIELDS and name not in compat_flags.NAMES:
        raise ValueError(f"{source} is not a setting{suggestion(name, [*FIELDS, *compat_flags.NAMES])}")
    try:
        if compat_flags.is_switch(name):
            value = _truth(value)
        return {ours: _typed(FIELDS[ours], given) for ours, given in compat_flags.translate(name, value).items()}
    except ValueError as error:
        shown = "" if name == "api_key" else f" is {value!r}"
        raise ValueError(f"{source}{shown}: {str(error).replace('Expected', 'expected')}") from None


def suggestion(wrong: str, names: Iterable[str]) -> str:
    if advice := compat_flags.instead_of(wrong):
        return f": {advice}"
    close = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _typed(field: Field, value: object) -> object:
    match field.kind, value:
        case inspect.BoolType(), str():
            value = _truth(value)
        case inspect.IntType(), str(text) if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
            value = int(float(short[1]) * _MULTIPLES[short[2]])
        case inspect.ListType(), str(text):
            value = [item.strip() for item in text.split(",")]
        case inspect.ListType(), _:
            value = [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
        case inspect.StrType(), int() | float():
            value = str(value)
        case inspect.LiteralType(values=choices), str(text):
            value = text.lower()
            if value not in choices:
                raise ValueError(f"it must be one of {', '.join(map(str, choices))}")
    return msgspec.convert(value, field.annotation, strict=False)


def _truth(value: object) -> bool:
    if str(value).lower() not in _TRUTHS:
        raise ValueError("it must be true or false")
    return _TRUTHS[str(value).lower()]
