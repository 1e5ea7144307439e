"""Runs one request's formatter and sends what it writes. Every endpoint's formatter is called from here alone.

A response is synchronous until its formatter first returns an awaitable. From then on it has a task of its own, which
takes its events in order and holds up no other request.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import chain

from tailrace.ipc.blame import NOBODY
from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Event, Failed, Started, StopChoice, Tokens
from tailrace.ipc.pool import Assign
from tailrace.workers.blame import blamed
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.outbox import Outbox
from tailrace.workers.transcript import Transcript

log = logging.getLogger(__name__)


class Response:
    """One open request: it takes the events of its log, and puts its chunks and its end in the outbox."""

    def __init__(
        self,
        assign: Assign,
        call: Call,
        job: Job,
        context: Context,
        outbox: Outbox,
        note: memoryview,
        end: Callable[[int, Error | None], None],
        flush_soon: Callable[[], None],
    ) -> None:
        self._id = assign.request_id
        self._job = job
        self._outbox = outbox
        self._note = note
        self._end = partial(end, self._id)
        self._flush_soon = flush_soon
        runs_user_code = job.runs_user_code or context.plugins.is_user_code(type(job.formatter))
        self._suspect = self._id if runs_user_code else NOBODY  # who is blamed if the worker dies during `take`
        stop_choice = partial(_stop_choice, outbox, self._id)
        self._transcript = Transcript(job, call, context, stop_choice)
        self._num_events = 0
        self._num_delivered = assign.num_delivered  # a worker before this one sent the output of these
        self._is_flowing = False  # it streams, and has sent its head and caught up with what the client has
        self._parts: list[bytes] = []
        self._queue: asyncio.Queue[Event] | None = None
        self._task: asyncio.Task[None] | None = None

    def take(self, event: Event) -> None:
        if self._queue is not None:
            self._queue.put_nowait(event)
            return
        self._note[0] = self._suspect
        try:
            transcript = self._transcript
            written = transcript.advance(event) if type(event) is Tokens else self._read(event)
            if (type(written) is bytes or written is None) and self._is_flowing and not transcript.is_complete:
                self._num_events += 1  # the usual case
                self._outbox.data(self._id, self._num_events, written or b"")
                if self._suspect != NOBODY:
                    self._outbox.beat()
            else:
                self._write(self._results_from(written))
        except BaseException as error:  # even `sys.exit` in a formatter ends only its own request
            self._fail_with(error)
        finally:
            self._note[0] = NOBODY

    def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()

    def _read(self, event: Event) -> object:
        if isinstance(event, Failed):
            raise _EngineError(event.failure.status, event.failure.message)
        assert isinstance(event, Started | Tokens)
        return self._transcript.start(event) if isinstance(event, Started) else self._transcript.advance(event)

    def _results_from(self, written: object) -> Iterator[object]:
        """All that the formatter writes for an event, from the first of it on."""
        if not self._transcript.is_complete:
            return iter([written])
        # Building a very large whole response can exhaust memory or time, so here even our formatters are blamed.
        self._note[0] = self._id
        return chain([written], self._transcript.finish())

    def _write(self, results: Iterator[object]) -> None:
        for written in results:
            if not self._keep(written):
                self._queue = asyncio.Queue()
                self._task = asyncio.create_task(
                    self._guard(self._write_in_turn(chain([written], results), self._queue))
                )
                return
        self._send()

    async def _write_in_turn(self, results: Iterator[object], queue: asyncio.Queue[Event]) -> None:
        while True:
            for written in results:
                while not self._keep(written):
                    written = await written  # type: ignore[misc]
            if self._task is not None:
                self._send()
                self._flush_soon()
            if self._task is None:
                return
            results = self._results_from(self._read(await queue.get()))

    async def _guard(self, writing: Awaitable[None]) -> None:
        try:
            await blamed(writing, self._note, self._suspect)
        except BaseException as error:
            if self._task is not None:  # else it was `close` that cancelled it
                self._fail_with(error)
                self._flush_soon()

    def _keep(self, written: object) -> bool:
        """Adds what the formatter wrote to the next chunk. False if it has to be awaited first."""
        if isinstance(written, str):
            self._parts.append(written.encode())
        elif isinstance(written, bytes | bytearray):
            self._parts.append(bytes(written))
        elif inspect.isawaitable(written):
            return False
        elif written is not None:
            raise TypeError(f"a formatter must return str, bytes or None, not {type(written).__name__}")
        return True

    def _send(self) -> None:
        """An event's output goes out whole or not at all, and the last one together with the end."""
        self._outbox.beat()
        self._num_events += 1
        self._is_flowing = self._job.stream and self._num_events >= self._num_delivered
        is_complete = self._transcript.is_complete
        if self._job.stream or is_complete:
            data = b"".join(self._parts)
            self._parts.clear()
            if self._num_events > self._num_delivered:
                if self._num_events == 1 or not self._job.stream:
                    self._outbox.head(self._id, _header_value(self._job.formatter.content_type))
                self._outbox.data(self._id, self._num_events, data)
        if is_complete:
            self._end(None)

    def _fail_with(self, error: BaseException) -> None:
        if isinstance(error, _EngineError):
            status, message = error.args
        else:
            log.error("request %s failed in postprocessing", self._job.id, exc_info=error)
            status, message = 500, f"postprocessing failed: {describe(error)}"
        has_begun = self._job.stream and (self._num_events or self._num_delivered)
        try:
            self._end(
                self._error_in_stream(status, message) if has_begun else self._job.describe_error(status, message)
            )
        except BaseException:
            log.exception("request %s: its formatter could not write the error", self._job.id)
            self._end(Error(status, message))

    def _error_in_stream(self, status: int, message: str) -> Error:
        self._parts.clear()
        if not self._keep(self._job.formatter.error(status, message)):
            raise TypeError("a formatter's error method must not be async")
        return Error(status, message, b"".join(self._parts) or None)


class _EngineError(Exception):
    """The scheduler failed the request. The arguments are the status and the message."""


def describe(error: BaseException) -> str:
    """Safe to send, whatever a user's exception holds."""
    try:
        text = str(error)
    except BaseException:
        text = "(its message cannot be shown)"
    return f"{type(error).__name__}: {text}"[:2000].encode(errors="replace").decode()


def _header_value(content_type: object) -> str:
    if not (isinstance(content_type, str) and content_type and content_type.isascii() and content_type.isprintable()):
        raise TypeError("a formatter's content_type must be one line of ASCII")
    return content_type


def _stop_choice(outbox: Outbox, request_id: int, choice: int) -> None:
    outbox.to_scheduler(StopChoice(request_id, choice))
