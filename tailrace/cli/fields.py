"""One setting's value, from text or a file's scalar to its type, wherever it came from."""

import re
from contextlib import suppress
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from tailrace.ipc.settings import ABOUT, Settings

_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM: 8k is 8000, and 8K is 8192
_JSON_LIST = re.compile(r'\s*\[\s*(".*"\s*)?\]\s*', re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def kind_of(name: str) -> inspect.Type:
    """The type of a setting's value when it is not None."""
    kind = inspect.type_info(FIELDS[name].type)
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def typed(name: str, value: object) -> object:
    match kind_of(name), value:
        case inspect.BoolType(), str():
            value = truth(value)
        case inspect.IntType(), str(text) if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
            value = int(float(short[1]) * _MULTIPLES[short[2]])
        case inspect.IntType() | inspect.FloatType(), "None":
            value = None
        case inspect.IntType() | inspect.FloatType() as kind, str(text):
            with suppress(ValueError):  # Python reads YAML's 4_096 and .9, where msgspec takes only JSON's spellings
                value = int(text) if isinstance(kind, inspect.IntType) else float(text)
        case inspect.ListType(), None | [] | [None] if ABOUT[name].is_guard:
            value = [""]  # which `check` refuses, unless a later source gives a value
        case _, None if ABOUT[name].is_guard:
            value = ""
        case inspect.ListType(), str(text) | [str(text)] if _JSON_LIST.fullmatch(text) and not ABOUT[name].is_secret:
            value = typed(name, []) if text.strip("[] \n") == "" else msgspec.json.decode(text)
        case inspect.ListType(), str(text):
            value = [item.strip() for item in text.split(",")]
        case inspect.ListType(), _:
            items = (item for item in (value if isinstance(value, list) else [value]) if item is not None)
            value = [msgspec.json.encode(item).decode() if isinstance(item, dict) else str(item) for item in items]
        case inspect.DictType(), _:
            value = as_object(value)
        case inspect.StrType(), int() | float():
            value = str(value)
        case inspect.LiteralType(values=choices), str(text):
            value = text.lower()
            if value not in choices:
                raise ValueError(f"it must be one of {', '.join(map(str, choices))}")
    return msgspec.convert(value, FIELDS[name].type, strict=False)


def as_object(value: object) -> dict[str, Any]:
    if value in ("None", "null"):
        return {}
    if isinstance(value, str) and "=" in value and not value.lstrip().startswith("{"):  # older: image=4,video=0
        pairs = (item.strip().partition("=") for item in value.split(","))
        return {key: as_scalar(text) for key, _, text in pairs}
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError('it must be a JSON object, such as {"key": 1}')
    return value


def as_scalar(value: object) -> object:
    """One key's value, whose type nothing declares. Text that is not JSON stays text."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return _PYTHON_WORDS.get(value, value)


def truth(value: object) -> bool:
    """YAML's words, such as `yes` and `off`, and also 1 and 0."""
    word = str(value).lower()
    try:
        return msgspec.convert(yaml.SafeLoader.bool_values.get(word, word), bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError("it must be true or false") from None
