"""The real worker, fed requests' logs by hand."""

import contextvars
import logging
from dataclasses import dataclass, field
from itertools import count, cycle, islice, zip_longest
from typing import Any, NamedTuple

import msgspec

from tailrace.ipc.blame import NOTE_BYTES
from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Event, Events, Started, Submit, Tokens
from tailrace.ipc.generation import Finish, Logprob
from tailrace.ipc.pool import Assign, Output, Placement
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


class Script(NamedTuple):
    """A request, and what the model writes for it."""

    route: str
    body: dict[str, Any]
    choices: list[list[list[int]]]  # the steps of each; if it asks for more choices, they repeat these
    finish: Finish
    number: int = 0  # its id is made from this


class Rig(logging.Handler):
    """Plays logs to a `Worker`. It is a logging handler so as to catch the errors that the worker logs."""

    def __init__(self, context: Context) -> None:
        super().__init__(logging.ERROR)
        self.context = context
        self._loop = BlamingLoop()
        note = memoryview(bytearray(NOTE_BYTES)).cast("q")
        self._worker = Worker(context, Outbox(self._to_router, self._to_scheduler), note)
        self._ids = count(1)
        logger = logging.getLogger("tailrace.workers")
        logger.handlers, logger.propagate = [self], False

    def play(self, *scripts: Script) -> list[Answer]:
        """Several requests are open together, and their events take turns."""
        self._scripts = {next(self._ids): script for script in scripts}
        self._answers = {request_id: Answer() for request_id in self._scripts}
        self._open, self._unsubmitted, self._ended = set(self._scripts), set(self._scripts), self._loop.create_future()
        self._logs: list[list[Event]] = []
        for request_id, script in self._scripts.items():
            raw = msgspec.Raw(msgspec.msgpack.encode(msgspec.json.encode(script.body)))
            assign = Assign(
                request_id, script.route, raw, {"content-type": "application/json"}, f"{script.number:032}", created=0
            )
            assign.num_granted_bytes = self.context.settings.request_memory_bytes
            assign.placement = Placement(request_id)
            self._loop.call_soon(self._worker.handle, assign)
        self._loop.run_until_complete(self._ended)
        return list(self._answers.values())

    def emit(self, record: logging.LogRecord) -> None:
        for answer in self._answers.values():
            answer.logged.append(self.format(record))

    def _to_scheduler(self, placement: Placement, message: object) -> None:
        if not isinstance(message, Submit):
            return
        request_id, script = message.request_id, self._scripts[message.request_id]
        self._answers[request_id].was_accepted = True
        events: list[Event] = [Started(request_id, seed=0)]
        choices = list(islice(cycle(script.choices), len(message.prompts) * message.n))
        for number in range(max(map(len, choices))):
            for choice, steps in enumerate(choices):
                if number < len(steps):
                    event = Tokens(
                        request_id, choice, steps[number], script.finish if number == len(steps) - 1 else None
                    )
                    if message.sampling.logprobs is not None:
                        event.logprobs = [Logprob(-0.5, 1) for _ in event.token_ids]
                    events.append(event)
        self._logs.append(events)
        self._begin_after(request_id)

    def _begin_after(self, request_id: int) -> None:
        """The logs begin once every request has been submitted or refused."""
        self._unsubmitted.discard(request_id)
        if not self._unsubmitted and self._logs:
            events = [event for turn in zip_longest(*self._logs) for event in turn if event is not None]
            self._logs = []
            self._loop.call_soon(self._worker.handle, Events(events), context=contextvars.Context())

    def _to_router(self, output: object) -> None:
        assert isinstance(output, Output)
        for request_id, data in zip(output.ids, output.data, strict=True):
            self._answers[request_id].chunks += filter(None, [data])
        for end in output.ends:
            self._answers[end.id].error = end.error
            self._open.remove(end.id)
            self._begin_after(end.id)
            if not self._open:
                self._ended.set_result(None)
