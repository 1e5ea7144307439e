"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and any line ending."""

import io
import json
from collections.abc import Iterator
from pathlib import Path


def read_text(path: str | Path) -> str:
    return "\n".join(line for _, line in _all_lines(path, strict=True))


def numbered_lines(path: str | Path, *, strict: bool = True) -> Iterator[tuple[int, str]]:
    """Every line that is not blank, without its ending, in constant memory.

    A line with bytes that are not text is a `ValueError`; or, unless `strict`, it comes with lone surrogates in it.
    """
    return ((number, line) for number, line in _all_lines(path, strict) if line.strip())


def _all_lines(path: str | Path, strict: bool) -> Iterator[tuple[int, str]]:
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors), 1):
                line = line.rstrip("\n").lstrip("\ufeff")
                if strict and not is_text(line):
                    raise ValueError(f"{path}, line {number}: not UTF-8 or UTF-16 text; save the file as UTF-8")
                yield number, line
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding} text; save the file as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def is_text(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return "\0" not in line
