"""The real worker, fed one request's log by hand."""

import logging
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailrace.ipc.blame import NOTE_BYTES
from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Event, Events, Started, Submit, Tokens
from tailrace.ipc.generation import Finish, Logprob
from tailrace.ipc.pool import Assign, Output
from tailrace.workers.blame import BlamingLoop
from tailrace.workers.job import Context
from tailrace.workers.outbox import Outbox
from tailrace.workers.worker import Worker


@dataclass
class Answer:
    chunks: list[bytes] = field(default_factory=list)
    error: Error | None = None
    was_accepted: bool = False
    logged: list[str] = field(default_factory=list)  # tracebacks


class Rig(logging.Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(logging.ERROR)
        self.context = context
        self._loop = BlamingLoop()
        note = memoryview(bytearray(NOTE_BYTES)).cast("q")
        self._worker = Worker(context, Outbox(self._to_router, self._to_scheduler), note)
        self._request_id = 0
        logger = logging.getLogger("tailrace.workers")
        logger.handlers, logger.propagate = [self], False

    def play(self, route: str, body: dict[str, Any], steps: list[list[int]], finish: Finish) -> Answer:
        self._answer, self._ended = Answer(), self._loop.create_future()
        self._steps, self._finish = steps, finish
        self._request_id += 1
        raw = msgspec.Raw(msgspec.msgpack.encode(msgspec.json.encode(body)))
        assign = Assign(self._request_id, route, raw, {"content-type": "application/json"}, "0" * 32, created=0)
        assign.num_granted_bytes = self.context.settings.request_memory_bytes
        self._loop.call_soon(self._worker.handle, assign)
        self._loop.run_until_complete(self._ended)
        return self._answer

    def emit(self, record: logging.LogRecord) -> None:
        self._answer.logged.append(self.format(record))

    def _to_scheduler(self, message: object) -> None:
        if not isinstance(message, Submit):
            return
        self._answer.was_accepted = True
        events: list[Event] = [Started(message.request_id, seed=0)]
        for number, step in enumerate(self._steps, 1):
            for choice in range(len(message.prompts) * message.n):
                event = Tokens(message.request_id, choice, step, self._finish if number == len(self._steps) else None)
                if message.sampling.logprobs is not None:
                    event.logprobs = [Logprob(-0.5, 1) for _ in step]
                events.append(event)
        self._loop.call_soon(self._worker.handle, Events(events))

    def _to_router(self, output: object) -> None:
        assert isinstance(output, Output)
        self._answer.chunks += filter(None, output.data)
        for end in output.ends:
            self._answer.error = end.error
            self._ended.set_result(None)
