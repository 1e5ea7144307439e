"""A call's arguments as the `input` of a `tool_use` block, which must be a JSON object whatever the model wrote.

Anthropic's clients parse the input as it arrives, and raise at the first character that no JSON could hold. So text is
passed on only as far as it is valid, and only up to a point at which the object can still be closed.
"""

import re
from typing import Literal

import msgspec

INVALID_JSON = "INVALID_JSON"  # the key under which Anthropic's documentation has clients wrap broken arguments

_MAX_DEPTH = 64  # the input comes back in the next request's body, whose depth is limited
_MAX_ATOM = 100
_SPACE = re.compile(r"[ \t\r\n]+")
_ATOM = re.compile(r"[\w.+-]+")
_VALID_ATOM = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NEEDS_A_LOOK = re.compile(r'["\\\x00-\x1f]').search
_HEX = "[0-9a-fA-F]"
_CHARACTERS = re.compile(
    rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})++"
)
_LONGEST_ESCAPE = len(r"\ud83e\udd89")
_CLOSERS = {"{": "}", "[": "]"}

_State = Literal["object", "key", "in key", "colon", "value", "in value", "comma", "end", "broken"]


class ToolInput:
    """Arguments that are broken or cut short end as `{"INVALID_JSON": "all that the model wrote"}`.

    Each key that has gone out by then is given again as null, so that no tool runs on half of a command or a file.
    """

    def __init__(self) -> None:
        self._state: _State = "object"
        self._written: list[str] = []
        self._unread = ""  # a number, a word or an escape, of which more may come
        self._held: list[str] = []  # valid so far, but the object could not be closed after it: a comma, a key
        self._closers: list[str] = []
        self._is_empty = False  # the innermost object or array has just opened
        self._key: list[str] = []  # the latest key of the outermost object, as it was spelled
        self._sent_keys: list[str] = []

    def feed(self, text: str) -> str:
        self._written.append(text)
        if self._state == "in value" and not self._unread and not _NEEDS_A_LOOK(text):
            return text
        text, position, sent = self._unread + text, 0, ""
        while position < len(text) and self._state != "broken":
            token, can_close = self._read_token(text, position)
            if not token:
                break
            position += len(token)
            self._held.append(token)
            if can_close:
                sent += "".join(self._held)
                self._held.clear()
        self._unread = "" if self._state == "broken" else text[position:]
        return sent

    def finish(self, is_cut: bool) -> str:
        written = "".join(self._written)
        if self._state == "end" and not self._unread:
            return "".join(self._held)
        if not written.strip() and not is_cut:
            return "{}"
        opening = "" if self._closers else "{"
        if self._sent_keys:
            opening = "".join(reversed(self._closers[1:])) + ", "
        nulls = "".join(f"{key}: null, " for key in self._sent_keys)
        return f'{opening}{nulls}"{INVALID_JSON}": {msgspec.json.encode(written).decode()}}}'

    def _read_token(self, text: str, position: int) -> tuple[str, bool]:
        """The next token, if it is whole and valid, and whether the object could be closed right after it."""
        state, character = self._state, text[position]
        if state in ("in key", "in value"):
            return self._read_in_string(text, position), state == "in value"
        if space := _SPACE.match(text, position):
            return space[0], False
        if state == "value" and (atom := _ATOM.match(text, position)):
            if atom.end() == len(text) and len(atom[0]) <= _MAX_ATOM:
                return "", False
            if len(atom[0]) > _MAX_ATOM or not _VALID_ATOM.fullmatch(atom[0]):
                return self._break(), False
            self._begin_value("comma")
            return atom[0], True
        return self._read_punctuation(character)

    def _read_punctuation(self, character: str) -> tuple[str, bool]:
        state, closers = self._state, self._closers
        match state, character:
            case ("object", "{") | ("value", "{" | "[") if len(closers) < _MAX_DEPTH:
                self._begin_value("key" if character == "{" else "value")
                closers.append(_CLOSERS[character])
                self._is_empty = True
                return character, True
            case "value", '"':
                self._begin_value("in value")
                closers.append('"')
                return character, True
            case "key", '"':
                self._state, self._is_empty = "in key", False
                self._key = [character] if len(closers) == 1 else self._key
            case "colon", ":":
                self._state = "value"
            case "comma", ",":
                self._state = "key" if closers[-1] == "}" else "value"
            case _ if (state == "comma" or self._is_empty) and character == closers[-1]:
                self._is_empty = False
                if len(closers) > 1:
                    self._state = "comma"
                    return closers.pop(), True
                self._state = "end"  # the last brace waits, since anything after it would make the whole invalid
            case _:
                return self._break(), False
        return character, False

    def _read_in_string(self, text: str, position: int) -> str:
        is_key = self._state == "in key"
        if characters := _CHARACTERS.match(text, position):
            token = characters[0]
        elif text[position] == '"':
            token, self._state = '"', "colon" if is_key else "comma"
            if not is_key:
                self._closers.pop()
        else:
            may_be_an_escape = text[position] == "\\" and len(text) - position < _LONGEST_ESCAPE
            return "" if may_be_an_escape else self._break()
        if is_key and len(self._closers) == 1:
            self._key.append(token)
        return token

    def _begin_value(self, state: _State) -> None:
        self._state, self._is_empty = state, False
        if len(self._closers) == 1:
            self._sent_keys.append("".join(self._key))

    def _break(self) -> str:
        self._state = "broken"
        return ""
