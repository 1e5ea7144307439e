"""The output: a row for each item, in the order of the input, each written whole as soon as its turn has come."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tailrace.batch.items import Item
from tailrace.batch.pending import Pending
from tailrace.batch.provenance import Provenance, Served
from tailrace.batch.rows import Row, is_cut_short, read_row

_ADVICE = "Name another file, or give --overwrite"


class Results:
    """A finished row is always in the file, or among the pending ones. Nothing is changed before `begin`."""

    def __init__(self, file: BinaryIO, path: str | None, pending: Pending, overwrite: bool = False) -> None:
        """`path` is None for a pipe or a terminal, where nothing can be resumed."""
        self.num_rows = 0  # in the file
        self.pending = pending
        self.served = Served([])  # the engine that answers in this run
        self._num_errors = self._num_found = 0
        self._file, self._path, self._overwrite = file, path, overwrite
        self._size_to_keep = 0
        self._size_found = 0  # beyond `_size_to_keep` are the rows from the first error on, if errors are tried again
        self._early: dict[int, str] = {}  # the ids of this run's pending rows, by their items' numbers
        self._provenance = Provenance()

    @property
    def has_rows(self) -> bool:
        return bool(self.num_rows or self._early)

    def read_finished(self, items: Iterator[Item], retries_errors: bool = False) -> None:
        """Takes an item for each row of the file, and refuses a file that is not this batch's own.

        The run goes on after the first `num_rows` items, which are fewer than it took if errors are tried again.
        """
        if self._path is None or self._overwrite:
            return

        def keeps(row: Row) -> bool:
            self._provenance.add(row)
            return not (retries_errors and row.error)

        self._file.seek(0)
        number = 0
        for line in self._file:
            if is_cut_short(line):
                break
            if line.strip():
                row, item, number = read_row(line), next(items, None), number + 1
                # An error row that will be replaced may be that of a line which has been mended since.
                if (is_kept := keeps(row)) and (item is None or row.id not in (item.id, *item.former_ids)):
                    raise ValueError(
                        f"{self._path} is not from this batch: its row {number} was not made from this input, model "
                        f"and sampling flags. {_ADVICE}"
                    )
                if is_kept and self.num_rows == number - 1:
                    self.num_rows, self._num_errors = number, self._num_errors + (row.error is not None)
            self._size_found += len(line)
            if self.num_rows == number:
                self._size_to_keep = self._size_found
        self._num_found = self.num_rows
        self.pending.load(keeps)

    def begin(self, served: Served) -> None:
        """Once an engine answers, so that a run that cannot start destroys nothing."""
        if part := self._provenance.difference(served):
            raise ValueError(f"the rows of {self._path} were made with another {part}. {_ADVICE}")
        self.served = served
        if self._path is None:
            return
        if self._overwrite:
            self.pending.remove()
        self._file.seek(self._size_to_keep)
        while self._file.tell() < self._size_found:
            if (row := read_row(line := self._file.readline())).id and row.error is None:
                self.pending.put(row.id, line.rstrip() + b"\n")
        self._file.truncate(self._size_to_keep)

    def add(self, item: Item, line: bytes | None) -> None:
        """In any order. With None, the row is a pending one from an earlier run."""
        if line is None:
            self._num_found += 1
        else:
            if self._provenance.has_other_weights(row := read_row(line)):
                raise ValueError("the server's weights have been replaced, and one file does not get two models' rows")
            self._provenance.add(row)
            if item.number == self.num_rows + 1:
                self._write(line)
            else:
                self.pending.put(item.id, line)
        if item.number > self.num_rows:
            self._early[item.number] = item.id
        while row_id := self._early.pop(self.num_rows + 1, None):
            self._write(self.pending.read(row_id))
            self.pending.drop(row_id)

    def summary(self, total: int | None) -> str:
        text = f"{self.num_rows}{'' if total is None else f' of {total}'} rows written, {self._num_errors} with errors"
        if self._num_found:
            text += f"; {self._num_found} were there from an earlier run"
        if self._path and self._early:
            text += f"; {len(self._early)} later ones are kept in {self._path}.pending"
        if self._path and self.num_rows < (total or 0):
            text += f"; to resume, run it again{' without --overwrite' if self._overwrite else ''}"
        return text

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self.num_rows += 1
        self._num_errors += read_row(line).error is not None


@contextmanager
def open_results(path: str, source: str, overwrite: bool) -> Iterator[Results]:
    """The block either gives every item its row, or raises."""
    with _open_output(path, source) as (file, is_file, is_new):
        pending = Pending(f"{path}.pending", os.stat(path).st_mode & 0o777) if is_file else Pending(None)
        if is_new:  # the results that those rows belong with have been deleted
            pending.remove()
        try:
            yield Results(file, path if is_file else None, pending, overwrite)
            pending.remove()
        finally:
            pending.close()


@contextmanager
def _open_output(path: str, source: str) -> Iterator[tuple[BinaryIO, bool, bool]]:
    """With whether it is a regular file, and whether it has just been made."""
    if path in ("-", "/dev/stdout"):
        yield sys.stdout.buffer, False, False
        return
    is_new = not os.path.exists(path)
    if not is_new and os.path.samefile(path, source):
        raise ValueError(f"{path} is the input; the results need a file of their own")
    is_file = is_new or os.path.isfile(path)
    with _open(path, is_file) as file:
        if is_file:
            _lock(file, path)
        yield file, is_file, is_new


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
