"""A dialect's markup, from the way that its chat template spells it to patterns that find it in text cut anywhere.

A spelling is literal text with fields, as in `<function=$name>`. Models keep to the tags better than to the layout, so
whitespace is free wherever the spelling has some, and around tags. Every pattern has a bounded length, and so has the
text that waits for one.
"""

import re
from collections.abc import Iterator

SPACE = r"\s{0,64}+"
FIELDS = {
    "name": r"""[^\s<>"'(){}\[\],;]{1,200}""",
    "key": r"""[^\n<>"']{1,200}""",
    "word": r"[^\s=,<>(){}\[\]]{1,200}",
    "id": r"[\w-]{0,64}",
    "index": r"\d{0,9}",
    "is_string": r"[a-z]{1,5}",
    "header": r"[^\n]{0,300}?",
}
_AROUND_TAGS = re.compile(r"(?=<|\$name)|(?<=>)")
_QUOTED_FIELD = re.compile(r'"(\$\w+)"')
_PIECES = re.compile(r"\$\w+|\s+|.")
_MAX_KNOWN_STARTS = 1024
_ANY_QUOTE = "\0"
_TAGS = re.compile(r"<[^<>\s$]+>|\[[A-Z_/]+\]")


def tags_in(spelling: str) -> list[str]:
    """Those that a tokenizer may have as special tokens."""
    return _TAGS.findall(spelling)


class Markup:
    """One piece of markup. It counts only if `then` follows, which is not part of it; `lead` is a pattern before it.

    The two together must end with a literal, so that more text cannot change a match.
    """

    def __init__(self, spelling: str, then: str = "", lead: str = "") -> None:
        own, following = list(_atoms(spelling)), list(_atoms(then))
        before, between = [lead] if lead else [], [SPACE] if own and following else []
        atoms = [*before, *own, *between, *following]
        plain = [FIELDS[atom[1:]] if atom[0] == "$" else atom for atom in atoms]
        named = [f"(?P<{atom[1:]}>{FIELDS[atom[1:]]})" if atom[0] == "$" else atom for atom in own]
        or_end = "".join(rf"(?:{atom}|\Z)" for atom in plain[1:])
        self.whole = "".join(plain)
        self.start = rf"(?!\Z){plain[0]}{or_end}\Z"  # the text ends inside it
        self.fields = re.compile("".join([*before, *named, "(?P<end>)", *plain[len(before) + len(own) :]]))
        self.first_character = (spelling.strip() or then.strip())[0]


class Markups:
    """Alternatives. Where several fit at one place, the first is taken."""

    def __init__(self, *options: Markup) -> None:
        self.options = options
        self.first_characters = frozenset(option.first_character for option in options)
        self.whole = re.compile("|".join(f"({option.whole})" for option in options) or "(?!)")
        self.whole_or_start = re.compile("|".join(f"({option.whole})|{option.start}" for option in options) or "(?!)")
        self._known_starts: set[str] = set()

    def remember_start(self, text: str) -> set[str]:
        """Notes a text that ends inside an option. Returns those noted so far, which recur from call to call."""
        if len(self._known_starts) >= _MAX_KNOWN_STARTS:
            self._known_starts.clear()
        self._known_starts.add(text)
        return self._known_starts

    def explain(self, found: re.Match[str]) -> tuple[int, re.Match[str]]:
        """Which option is whole in a match of either pattern, and its fields."""
        number = (found.lastindex or 0) - 1
        fields = self.options[number].fields.match(found.string, found.start())
        assert fields is not None
        return number, fields


def _atoms(spelling: str) -> Iterator[str]:
    """Fields, and patterns of one character or of a run of whitespace."""
    spelling = _QUOTED_FIELD.sub(rf"{_ANY_QUOTE}\1{_ANY_QUOTE}", spelling)
    for piece in _PIECES.findall(_AROUND_TAGS.sub(" ", spelling).strip()):
        if piece == _ANY_QUOTE:
            yield "[\"']?"
        else:
            yield SPACE if piece.isspace() else piece if piece[0] == "$" else re.escape(piece)
