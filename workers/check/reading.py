"""A response in a format that we do not know, read as far as it can be.

Framing may depend on the steps, and may hold clocks, counters and random ids. What it carries may not.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from tailrace.workers.check.streams import WORDS, word_id

BODY = "the body"
_JSON_START = re.compile(r'[{\["]')
_NOT_LABELS = re.compile("|".join([*WORDS, r"\\u[0-9a-f]{4}", r"\\.", "null", "none"]))


class Reading:
    """The response as text, and each string field of any JSON records in it, joined over the records."""

    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = [chunk.decode(errors="replace") for chunk in chunks]
        self.text = "".join(self.chunks)
        self.is_text = self.text.encode() == b"".join(chunks)
        fields = defaultdict(list)
        for record in _records(self.text):
            for path, value in _strings(record, ""):
                fields[f"the field {path.lstrip('.')}" if path else "the strings"].append(value)
        self.channels = {name: "".join(values) for name, values in fields.items()}
        """The strings at each place in its JSON records, joined; and the body itself, without its numbers."""
        self.channels[BODY] = re.sub(r"\d+(\.\d+)?(e-?\d+)?", "0", self.text)

    def count_words(self) -> Counter[str]:
        """A word may be cut over records, so it is looked for in their joined fields too."""
        texts = [text.casefold() for name, text in self.channels.items() if name != BODY]
        body = self.text.casefold()
        return Counter({word: max(body.count(word), sum(text.count(word) for text in texts)) for word in WORDS})

    def count_ids(self) -> Counter[str]:
        numbers = Counter(re.findall(r"(?<![\w.-])\d+(?![\w-]|\.\d)", re.sub(r"\\[nt]", " ", self.text)))
        return Counter({word: numbers[str(word_id(word))] for word in WORDS})


def labels(text: str) -> Counter[str]:
    """A format's own words, such as `done` or `stop`."""
    found = re.findall(r"\w{3,}", _NOT_LABELS.sub(" ", text.casefold()))
    return Counter(word for word in found if word.isascii() and word.replace("_", "").isalpha())


def _records(text: str) -> Iterator[object]:
    decode, at = json.JSONDecoder().raw_decode, 0
    while start := _JSON_START.search(text, at):
        try:
            record, at = decode(text, start.start())
        except (ValueError, RecursionError):
            at = start.end()
        else:
            yield record


def _strings(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, f"{path}.{key}")
