import logging
import os
from contextlib import suppress

from tailrace.ipc.logs import ImpatientHandler


def say(handler, text):
    handler.handle(logging.makeLogRecord({"msg": text}))


def test_a_reader_that_stalls_holds_nobody_up_and_is_told_what_it_missed():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n")
    os.set_blocking(writing, True)
    handler = ImpatientHandler(writing)
    for number in range(1500):
        say(handler, f"line {number} \udc80")
    with open(reading) as log:
        lines = (line for line in log if line.strip())
        assert [next(lines) for _ in range(1000)] == [f"line {number} \\udc80\n" for number in range(1000)]
        say(handler, "later")
        missed = next(line for line in lines if not line.startswith("line"))
        assert missed[:4] in ("(499", "(500") and "dropped" in missed and next(lines) == "later\n"
    os.close(writing)
