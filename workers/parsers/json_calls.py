"""Tool calls written as `{"name": ..., "arguments": ...}`, alone or in a list, with their keys in any order."""

from collections.abc import Container

import msgspec

from tailrace.plugins.parser import ToolArguments, ToolCallStart
from tailrace.workers.parsers.notations.notation import read_json
from tailrace.workers.parsers.reader import Reader, Reading

_ARGUMENT_KEYS = ("arguments", "parameters")
_USUAL_KEYS = ("name", *_ARGUMENT_KEYS, "type", "id", "function")


class JsonCallReader(Reader):
    """The part of `CallReader` for a call that is one JSON object, name and all."""

    def read_objects(self, known_names: Container[str] | None) -> Reading[bool]:
        """True if a call opened. With `known_names` no tag has announced a call, so other JSON is just an answer."""
        yield from self.span()
        is_list = yield from self.accept("[")
        called = False
        while (yield from self._read_call(known_names)):
            called = True
            yield from self.span()
            if is_list and (yield from self.accept("]")):
                self.held.clear()
                break
            if not ((yield from self.accept(",")) or (yield from self.accept(";")) or (yield from self.peek()) == "{"):
                break
        return called

    def _open_call(self, name: str, arguments: str) -> None:
        self.held.clear()
        self.parts.append(ToolCallStart(name))
        self.give(ToolArguments, arguments)

    def _read_call(self, known_names: Container[str] | None, is_inner: bool = False) -> Reading[bool]:
        yield from self.span()
        if not (yield from self.accept("{")):
            return False
        name = arguments = None
        has_odd_key = False
        while (key := (yield from self._read_key())) is not None:
            has_odd_key |= key not in _USUAL_KEYS
            if has_odd_key and known_names is not None:
                return False
            if key in _ARGUMENT_KEYS and name and (yield from self.peek()) == "{":
                self._open_call(name, "")
                if (yield from read_json(self)):
                    yield from self._skip_other_keys()
                return True
            if (
                key == "function" and not is_inner and (yield from self.peek()) == "{"
            ):  # the shape of a tool's definition
                if called := (yield from self._read_call(known_names, is_inner=True)):
                    yield from self._skip_other_keys()
                return called
            if (value := (yield from self._hold_value())) is None:
                return False
            if key == "name":
                name = _as_string(value)
                if not name or (known_names is not None and name not in known_names):
                    return False
            elif key in _ARGUMENT_KEYS:
                arguments = _as_arguments(value)
            if name and arguments:
                self._open_call(name, arguments)
                yield from self._skip_other_keys()
                return True
            if not (yield from self._accept_after_spaces(",")):
                break
        # With no arguments of its own, a call's odd keys are likely its arguments: dropping them would mislead.
        if name and not has_odd_key and (yield from self.accept("}")):
            self._open_call(name, "{}")
            return True
        return False

    def _skip_other_keys(self) -> Reading[None]:
        """Read to the end of a call's object. Well-formed keys that OpenAI's calls have no place for are dropped."""
        while (yield from self._accept_after_spaces(",")):
            key = yield from self._read_key()
            if key in (None, "name", *_ARGUMENT_KEYS) or (yield from self._hold_value()) is None:
                return
            self.held.clear()
        if (yield from self.accept("}")):
            self.held.clear()

    def _accept_after_spaces(self, literal: str) -> Reading[bool]:
        yield from self.span()
        return (yield from self.accept(literal))

    def _read_key(self) -> Reading[str | None]:
        """Hold everything up to the key's value."""
        yield from self.span()
        if (yield from self.peek()) != '"':
            return None
        key = yield from self._hold_value()
        if key is None or not (yield from self._accept_after_spaces(":")):
            return None
        yield from self.span()
        return _as_string(key)

    def _hold_value(self) -> Reading[str | None]:
        first = len(self.held)
        is_whole = yield from read_json(self, self.held.append)
        return ("".join(self.held[first:]) or None) if is_whole else None


def _as_string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None


def _as_arguments(value: str) -> str:
    """Some models write `null` for no arguments, and some put the JSON inside a string."""
    return "{}" if value in ("null", '""') else _as_string(value) or value
