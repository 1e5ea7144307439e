"""Settings as one source gives them (the flags, a file or the variables), under our names or another engine's."""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import inspect

from tailrace.cli.fields import FIELDS, as_object, as_scalar, kind_of, truth, typed
from tailrace.compat import vllm
from tailrace.compat.rules import Json, Meaning
from tailrace.compat.translate import NAMES, RENAMED, reads_object, shape_of, translate
from tailrace.ipc.settings import ABOUT


class Entry(NamedTuple):
    name: str  # with underscores. `a.b.c` is one key of the object `a`
    value: Any
    written: str  # its name in the source, for notices and errors
    place: str = ""  # what comes before that in an error


def read_entries(entries: Iterable[Entry]) -> Meaning:
    whole = Meaning()
    for entry in _with_keys_in_objects(entries):
        meaning = _read(entry)
        for name, value in meaning.settings.items():
            earlier = whole.settings.get(name)
            # A list may come under two names, as --plugin and --tool-parser-plugin.
            whole.settings[name] = list(dict.fromkeys(earlier + value)) if isinstance(earlier, list) else value
        whole.defaults |= meaning.defaults
        whole.hints += meaning.hints
        whole.notices += meaning.notices
    return whole


def takes_object(name: str) -> bool:
    ours = RENAMED.get(name, name)
    return shape_of(name) == "json" or (ours in FIELDS and FIELDS[ours].default_factory is dict)


def is_switch(name: str) -> bool:
    return shape_of(name) == "switch" or (name in FIELDS and isinstance(kind_of(name), inspect.BoolType))


def is_unset(name: str, value: object) -> bool:
    """Templates leave variables and keys empty. An empty guard is more likely a secret that failed to arrive."""
    return value in (None, "") and not (name in ABOUT and ABOUT[name].is_guard)


def suggestion(wrong: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _with_keys_in_objects(entries: Iterable[Entry]) -> list[Entry]:
    """The entries for an object and for its single keys become one. Keys win, wherever they stand."""
    whole: dict[str, Entry] = {}
    keys: list[tuple[list[str], Entry]] = []
    for entry in entries:
        path = vllm.KEYS.get(entry.name, entry.name).split(".")
        if len(path) > 1 and takes_object(path[0]):
            keys.append((path, entry))
        else:
            whole[entry.name] = entry
    for (name, *path), entry in keys:
        outer = whole.get(name, entry._replace(name=name, value={}, written=entry.written.partition(".")[0]))
        try:
            whole[name] = outer._replace(value=_with_key(as_object(outer.value), path, as_scalar(entry.value)))
        except ValueError as error:
            raise _error(outer, error) from None
    return list(whole.values())


def _with_key(within: object, path: list[str], value: Any) -> Json:
    inner = within if isinstance(within, dict) else {}
    key, *rest = path
    if rest:
        return inner | {key: _with_key(inner.get(key), rest, value)}
    return inner | {key: inner[key] + value if isinstance(inner.get(key), list) and isinstance(value, list) else value}


def _read(entry: Entry) -> Meaning:
    name, value = entry.name, entry.value
    if name not in FIELDS and name not in NAMES:
        raise ValueError(f"{entry.place}{entry.written} is not a setting{suggestion(name, [*FIELDS, *NAMES])}")
    try:
        value = truth(value) if shape_of(name) == "switch" else as_object(value) if reads_object(name) else value
        meaning = translate(name, value, entry.written)
        meaning.settings = {ours: typed(ours, given) for ours, given in meaning.settings.items()}
        meaning.defaults = {ours: typed(ours, given) for ours, given in meaning.defaults.items()}
    except ValueError as error:
        raise _error(entry, error) from None
    return meaning


def _error(entry: Entry, error: ValueError) -> ValueError:
    is_secret = ABOUT[entry.name].is_secret if entry.name in ABOUT else entry.name in vllm.SECRETS
    shown = "" if is_secret or isinstance(entry.value, bool) else f" is {entry.value!r}"
    return ValueError(f"{entry.place}{entry.written}{shown}: {str(error).replace('Expected', 'expected')}")
