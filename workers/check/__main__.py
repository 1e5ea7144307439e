"""Runs the checks in a child process and watches it, so that code which never returns, or exits, is a finding too."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from tailrace.workers.check.order import FaultError, Order
from tailrace.workers.check.streams import write_tokenizer
from tailrace.workers.check.subjects import find_subjects

_LOADING_SECONDS = 120  # a plugin may import a large library


def main(order: Order) -> int:
    verdicts: list[bool] = []
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder)
        while not _watch(order, folder, verdicts):
            pass
    print(f"{sum(verdicts)} of {len(verdicts)} passed")
    return 0 if all(verdicts) else 1


def _watch(order: Order, folder: str, verdicts: list[bool]) -> bool:
    """Checks the subjects that have no verdict yet. False if the child was lost to one of them."""
    fork = multiprocessing.get_context("fork")
    news, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=_check, args=(order, folder, len(verdicts), sender))
    child.start()
    sender.close()
    name, case = None, ""
    try:
        while news.poll(order.timeout if name else max(order.timeout, _LOADING_SECONDS)):
            match news.recv():
                case "subject", name:
                    pass
                case "case", case:
                    pass
                case "ok", summary:
                    print(f"ok    {name}: {summary}", flush=True)
                    verdicts.append(True)
                case "fault", verdict, details:
                    _report(name, verdict, case, *details)
                    verdicts.append(False)
                case "refused", message:
                    sys.exit(f"tailrace: {message}")
                case _:
                    return True
        verdict = f"never finishes: no end within {order.timeout:g} s"
        assert child.pid is not None
        os.kill(child.pid, signal.SIGUSR1)  # it writes where it is to standard error
        child.join(0.3)
    except EOFError:
        child.join(5)
        verdict = f"ends its process (exit code {child.exitcode})"
    finally:
        child.kill()
        child.join()
    if name is None:
        sys.exit(f"tailrace: plugin {order.plugin} did not load: it {verdict.partition(':')[0]}")
    _report(name, verdict, case)
    verdicts.append(False)
    return False


def _check(order: Order, folder: str, first: int, news: Connection) -> None:
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        subjects = find_subjects(order, folder)
    except ValueError as error:
        news.send(("refused", str(error)))
        return
    for name, check in subjects[first:]:
        news.send(("subject", name))
        try:
            news.send(("ok", check(lambda case: news.send(("case", case)))))
        except FaultError as fault:
            news.send(("fault", str(fault), fault.details))
    news.send(("done",))


def _report(name: str | None, verdict: str, case: str, *details: str) -> None:
    print(f"FAIL  {name} {verdict}")
    print(textwrap.indent("\n".join([f"on {case}", *details]), " " * 6), flush=True)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with suppress(KeyboardInterrupt):
        sys.exit(main(msgspec.json.decode(sys.argv[1], type=Order)))
    sys.exit(130)
