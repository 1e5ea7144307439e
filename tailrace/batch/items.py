"""The input: one item for each line that is not blank. A line that cannot run is an item too, with its fault."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec

from tailrace.ipc.textfile import is_text, numbered_lines

Json = dict[str, Any]

# By the field that tells a request's route where it has no `url`.
_URLS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
    "queries": "/v1/score",
}
_KNOWN_URLS = (*_URLS.values(), "/v2/rerank")
_FIRST_URLS = _URLS["messages"], _URLS["prompt"]  # the first release knew no others
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")
_BINARY_STARTS = ("PK\x03\x04", "\x1f\udc8b", "%PDF-", "PAR1", "{\\rtf")


@dataclass(slots=True)
class Item:
    """One line of the input."""

    number: int  # from 1, without the blank lines
    line: int
    size: int
    is_text: bool
    id: str = ""  # of its row: a digest of its number, its content and the flags that bear on it
    former_ids: tuple[str, ...] = ()  # of the error row that a release without its route gave it
    custom_id: Any = None
    url: str = ""
    body: Json = field(default_factory=dict)
    prompt: str | None = None  # of a text line
    fault: tuple[str, str] | None = None  # a code and a message


def count_items(path: str) -> int | None:
    """None for a pipe, which can be read only once."""
    return sum(1 for _ in numbered_lines(path, strict=False)) if os.path.isfile(path) else None


def read_items(path: str, input_format: str | None, flags: object) -> Iterator[Item]:
    lines = numbered_lines(path, strict=False)
    first = next(lines, None)
    if first is None:
        raise ValueError(f"{path} holds no requests")
    as_text = (input_format or _find_format(path, first[1].strip())) == "text"
    salt = json.dumps(flags, sort_keys=True)
    for number, (line, text) in enumerate(chain([first], lines), 1):
        item = Item(number, line, len(text), as_text, custom_id=f"request-{number}" if as_text else None)
        if not is_text(text):
            item.fault = "invalid_encoding", "it has a NUL, or is not UTF-8 or UTF-16; save the file as UTF-8 text"
        elif as_text:
            item.prompt = text.rstrip()  # spaces that nobody sees would change the tokens
        else:
            item.fault = _read_request(text.strip(), item)
        item.id = _row_id(salt, item, item.url, item.body)
        if item.url and item.url not in _FIRST_URLS:  # it refused the line's url, or took a line without for a prompt
            item.former_ids = _row_id(salt, item, "", {}), _row_id(salt, item, _URLS["prompt"], item.body)
        yield item


def _row_id(salt: str, item: Item, url: str, body: Json) -> str:
    content = json.dumps([salt, item.number, item.custom_id, url, body, item.prompt], sort_keys=True)
    return f"batch_req_{hashlib.blake2b(content.encode(), digest_size=16).hexdigest()}"


def _find_format(path: str, first: str) -> str:
    name = path.lower()
    if first.startswith(_BINARY_STARTS) or "\0" in first:
        raise ValueError(f"{path} is not a plain text file; unpack it, or export it as text or JSONL")
    if name.endswith(_TABLE_SUFFIXES):
        raise ValueError(f"{path} is a table; give --input-format text if each of its lines is one whole prompt")
    if first in ("[", "{") or (first.startswith("[") and first[1:].lstrip().startswith('{"')):
        raise ValueError(f"{path} is one JSON document, not JSONL: put each request on a line of its own, with no [ ]")
    is_request = first.startswith("{") and any(f'"{key}"' in first for key in ("custom_id", "body"))
    is_json = name.endswith(_JSON_SUFFIXES) or (first.startswith('{"') and not name.endswith(".txt"))
    return "jsonl" if is_request or is_json else "text"


def _read_request(text: str, item: Item) -> tuple[str, str] | None:
    try:
        request = msgspec.json.decode(text)
        json.dumps(request)  # the row's id needs this, and it fails on deep nesting that msgspec accepts
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        return "invalid_json_line", f"not valid JSON ({error})"
    if not isinstance(request, dict):
        return "invalid_request", "a request must be a JSON object"
    item.custom_id, body = request.get("custom_id"), request.get("body")
    if not isinstance(body, dict):
        return "invalid_request", 'a request needs a "body" object, which holds its "messages", "prompt" or "input"'
    if str(request.get("method") or "POST").upper() != "POST":
        return "invalid_method", 'the "method" must be POST'
    url = request.get("url") or next((url for name, url in _URLS.items() if name in body), _URLS["prompt"])
    item.url = next((known for known in _KNOWN_URLS if url in (known, known.removeprefix("/v1"))), "")
    if not item.url:
        return "invalid_url", f'the "url" must be one of {", ".join(_KNOWN_URLS)}, not {str(url)[:100]}'
    item.body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return None
