"""The output: OpenAI's Batch rows, in the order of the input, each written whole as soon as its turn has come."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgspec

from tailrace.batch.items import Item
from tailrace.ipc.client import Error

_ROW_START = b'{"id":"batch_req_'


class _Row(msgspec.Struct):
    id: str
    error: Any = None


class Results:
    """Writes the rows. To resume a run, it first checks that the rows already in the file came from this input."""

    def __init__(self, file: BinaryIO, path: str | None, overwrite: bool = False) -> None:
        """`path` is None for a pipe or a terminal, where nothing can be resumed."""
        self.num_rows = 0
        self._num_errors = 0
        self._num_found = 0
        self._file = file
        self._path = path
        self._overwrite = overwrite
        # Cut at the first write, so that a run that cannot start destroys nothing.
        self._size_to_keep = None if path is None else 0

    def skip_finished(self, items: Iterator[Item]) -> None:
        """Takes from `items` those that have their row. Nothing is changed in a file that is not this batch's own."""
        if self._path is None or self._overwrite:
            return
        self._file.seek(0)
        size = 0
        for line in self._file:
            if not line.endswith(b"\n") and _ROW_START.startswith(line.rstrip(b"\0")[: len(_ROW_START)]):
                break  # a kill cut it short
            if line.strip():
                self._count_found(line, next(items, None))
            size += len(line)
        self._size_to_keep = size

    def write_answer(self, item: Item, data: bytes) -> None:
        try:
            body = msgspec.Raw(msgspec.json.format(data, indent=-1))
        except (msgspec.DecodeError, UnicodeDecodeError):  # a formatter of the user's own wrote it
            body = msgspec.Raw(msgspec.json.encode(data.decode(errors="replace")))
        self._write(item, {"status_code": 200, "request_id": item.id, "body": body}, None)

    def write_refusal(self, item: Item, error: Error) -> None:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        body = {"error": {"message": error.message, "type": kind, "param": None, "code": error.status}}
        self._write(item, {"status_code": error.status, "request_id": item.id, "body": body}, (kind, error.message))

    def write_fault(self, item: Item) -> None:
        self._write(item, None, item.fault)

    def summary(self, total: int | None) -> str:
        text = f"{self.num_rows}{'' if total is None else f' of {total}'} rows written, {self._num_errors} with errors"
        if self._num_found:
            text += f"; {self._num_found} were there from an earlier run"
        if self._path and self.num_rows < (total or 0):
            text += f"; to resume, run it again{' without --overwrite' if self._overwrite else ''}"
        return text

    def _count_found(self, line: bytes, item: Item | None) -> None:
        try:
            row = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=_Row)
        except (ValueError, msgspec.DecodeError, RecursionError):
            row = _Row("")
        if item is None or row.id != item.id:
            raise ValueError(
                f"{self._path} is not from this batch: its row {self.num_rows + 1} was not made from this input, model "
                "and sampling flags. Name another file, or give --overwrite"
            )
        self.num_rows = self._num_found = self.num_rows + 1
        self._num_errors += row.error is not None

    def _write(self, item: Item, response: object, fault: tuple[str, str] | None) -> None:
        error = fault and {"code": fault[0], "message": f"line {item.line}: {fault[1]}", "line": item.line}
        row = {"id": item.id, "custom_id": item.custom_id, "response": response, "error": error}
        if self._size_to_keep is not None:
            self._file.truncate(self._size_to_keep)
            self._size_to_keep = None
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()
        self.num_rows += 1
        self._num_errors += fault is not None


@contextmanager
def open_results(path: str, source: str, overwrite: bool) -> Iterator[Results]:
    if path in ("-", "/dev/stdout"):
        yield Results(sys.stdout.buffer, None)
        return
    if os.path.exists(path) and os.path.samefile(path, source):
        raise ValueError(f"{path} is the input; the results need a file of their own")
    is_file = os.path.isfile(path) or not os.path.exists(path)
    with _open(path, is_file) as file:
        if is_file:
            _lock(file, path)
        yield Results(file, path if is_file else None, overwrite)


def _open(path: str, is_file: bool) -> BinaryIO:
    try:
        return open(path, "a+b") if is_file else open(path, "wb")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def _lock(file: BinaryIO, path: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"another `tailrace batch` is writing {path}") from None
    except OSError:
        return  # a file system without locks
