"""Keeps a number of requests open: one is sent for each that ends, however slow an earlier one is.

The caller's thread reads and sends. Another writes the rows, since Ctrl-C never strikes there, and so cannot lose one.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from tqdm import tqdm

from tailrace.batch.items import Item
from tailrace.batch.results import Results
from tailrace.batch.rows import answer_row, fault_row, refusal_row
from tailrace.errors import EngineError
from tailrace.ipc.client import Error

Answer = bytes | Error
Send = Callable[[Item, Callable[[Answer], None]], None]  # returns at once, and has any thread give the answer

_MAX_CHARACTERS = 2**26  # in the open requests together
# No fault of the request's: it gets no row, and the next run takes it up.
_OF_THE_SERVER = (401, 403, 408, 502, 503, 504)


def run_items(items: Iterable[Item], send: Send, results: Results, max_open: int, total: int | None) -> None:
    answers: SimpleQueue[tuple[Item, Answer | None] | None] = SimpleQueue()
    written: SimpleQueue[Item | Exception] = SimpleQueue()
    writer = threading.Thread(target=_write_rows, args=(answers, written, results), daemon=True)
    num_open = num_characters = 0
    with tqdm(total=total, initial=results.num_rows, unit="request", smoothing=0, disable=None) as bar:

        def wait_for_one() -> None:
            nonlocal num_open, num_characters
            if isinstance(ended := written.get(), Exception):
                raise ended
            num_open, num_characters = num_open - 1, num_characters - ended.size
            bar.update()

        writer.start()
        try:
            for item in items:
                while num_open >= max_open or num_characters > _MAX_CHARACTERS or not written.empty():
                    wait_for_one()
                num_open, num_characters = num_open + 1, num_characters + item.size
                if item.fault or item.id in results.pending:
                    answers.put((item, None))
                else:
                    send(item, partial(lambda item, answer: answers.put((item, answer)), item))
            while num_open:
                wait_for_one()
        finally:
            answers.put(None)
            writer.join()


def _write_rows(
    answers: SimpleQueue[tuple[Item, Answer | None] | None],
    written: SimpleQueue[Item | Exception],
    results: Results,
) -> None:
    try:
        while (ended := answers.get()) is not None:
            match ended:
                case item, Error() as error if error.status in _OF_THE_SERVER:
                    written.put(EngineError(error.message))  # the answers behind it are still worth keeping
                    continue
                case item, Error() as error:
                    results.add(item, refusal_row(item, error))
                case item, bytes(data):
                    results.add(item, answer_row(item, data, results.served.fingerprint_of(item.body.get("model"))))
                case item, _:
                    results.add(item, fault_row(item) if item.fault else None)
            written.put(item)
    except Exception as failure:  # nothing more is written, since the file may end in half a row
        written.put(failure)
