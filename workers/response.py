"""Runs one request's formatter and sends what it writes. Every endpoint's formatter is called from here alone.

An event is formatted as it arrives, unless the response is behind: its formatter has returned an awaitable, it has used
up its slice of the loop's time, it is being rebuilt, or it waits for trials to end. Then its events queue for a task of
its own, which works in slices and holds up no other request.
"""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import monotonic

from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Event, Failed, PackedEvents, Started, Tokens, WeightVersion, unpacked
from tailrace.ipc.pool import Assign, Summary
from tailrace.workers.account import Account
from tailrace.workers.blame import Owner
from tailrace.workers.cost import Cost
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.outbox import Outbox
from tailrace.workers.preparing import SLICE_SECONDS, Preparer
from tailrace.workers.submission import Submission
from tailrace.workers.transcript import Transcript
from tailrace.workers.trials import Trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shared:
    """What a worker's responses have in common."""

    context: Context
    outbox: Outbox
    preparer: Preparer
    trials: Trials
    end: Callable[[int, Error | None], None]


class Response:
    """One open request: it takes the events of its log, and puts its chunks and its end in the outbox.

    It has an `owner` if it runs a plugin. The `Transcript` decides what is written; this decides when. It "has a lane"
    if `one_pass` may take its ordinary tokens.
    """

    def __init__(
        self,
        assign: Assign,
        call: Call,
        job: Job,
        cost: Cost,
        account: Account,
        owner: Owner | None,
        shared: Shared,
        submission: Submission,
    ) -> None:
        self._id = assign.request_id
        self._job = job
        self._owner = owner
        self._shared = shared
        self._outbox = shared.outbox
        self._cover = partial(account.cover_output, bytes_per_token=cost.per_token)
        self._num_covered = self._num_tokens_left = 0  # output tokens that the budget has room for, and those left
        self._transcript = Transcript(
            job, call, shared.context, submission.stop_choice, cost, shared.preparer, self._id
        )
        self._lane = submission.lane
        self._num_events = 0
        self._num_delivered = assign.num_delivered  # a worker before this one sent the output of these
        self._is_flowing = False  # it streams, and has sent its head and caught up with what the client has
        self._parts: list[bytes] = []
        # Without plugins and logprobs an event takes microseconds, so it is not worth timing.
        self._is_light = owner is None and not (job.num_top_logprobs or cost.prompt_logprobs or cost.echoes)
        self._has_lane = self._is_light and job.num_top_logprobs is None and len(job.prompts) * job.num_samples == 1
        self._debt = self._rested_at = 0.0  # the seconds that it has worked, less those that it has rested since
        self._backlog: deque[Event] = deque()
        self._task: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._keeps_task = False  # an `async` formatter's calls all run in one task, and so share its context

    def take(self, event: Event) -> None:
        try:
            if self._lane.last_event:
                self._close_lane()
            if type(event) is not Tokens:
                if type(event) is PackedEvents:
                    self._num_tokens_left -= event.num_tokens
                    self._fall_behind()
                self._take_any(event)
                return
            self._num_tokens_left -= len(event.token_ids)
            if self._is_flowing and self._is_light and self._task is None and self._num_tokens_left >= 0:
                written = self._transcript.advance(event)
                if type(written) is bytes and not self._transcript.is_complete:  # the usual case, written out
                    self._num_events += 1
                    self._outbox.data(self._id, self._num_events, written)
                else:
                    self._write(written)
            else:
                self._take_any(event)
            if self._has_lane and len(event.token_ids) == 1:  # after a step with drafts, the next has them too
                self._open_lane()
        except BaseException as error:  # even `sys.exit` in a formatter ends only its own request
            self._fail_with(error)

    def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()

    def _take_any(self, event: Event) -> None:
        if self._num_tokens_left < 0:
            self._claim_output()
        if self._task is not None:
            self._queue(event)
        elif self._is_light:
            self._format(event)
        else:
            self._format_timed(event)

    def _open_lane(self) -> None:
        if self._task is None and (self._is_flowing or not self._job.stream):
            self._has_lane = self._transcript.open_lane(self._lane, self._num_events, self._num_tokens_left)

    def _close_lane(self) -> None:
        num_tokens, self._num_events = self._lane.num_events - self._num_events, self._lane.num_events
        self._num_tokens_left -= num_tokens
        is_kept = self._keep(self._transcript.close_lane(self._lane, num_tokens))
        assert is_kept  # only a plugin, or a choice's first or last delta, makes anything to await

    def _claim_output(self) -> None:
        num_tokens = self._num_covered - self._num_tokens_left
        try:
            self._num_covered = self._cover(num_tokens)
        except ValueError as error:
            raise _EngineError(400, str(error)) from None
        self._num_tokens_left = self._num_covered - num_tokens

    def _format(self, event: Event) -> None:
        self._write(self._transcript.advance(event) if type(event) is Tokens else self._read(event))

    def _write(self, written: object) -> None:
        if (type(written) is bytes or written is None) and self._is_flowing and not self._transcript.is_complete:
            self._num_events += 1
            self._outbox.data(self._id, self._num_events, written or b"")
            return
        results = self._results_from(written)
        for written in results:
            if not self._keep(written):
                self._fall_behind(chain([written], results))
                return
        self._send()

    def _format_timed(self, event: Event) -> None:
        owner, began = self._owner, monotonic()
        debt = self._debt - (began - self._rested_at)
        if debt > SLICE_SECONDS or (owner is not None and self._shared.trials.are_on):
            self._fall_behind()
            self._queue(event)
            return
        if owner is None:
            self._format(event)
        else:
            owner.run(self._format, event)
        self._rested_at = monotonic()
        self._debt = self._rested_at - began + (debt if debt > 0 else 0.0)
        self._outbox.beat()

    def _read(self, event: Event) -> object:
        if isinstance(event, Failed):
            raise _EngineError(event.failure.status, event.failure.message)
        if isinstance(event, WeightVersion):
            self._transcript.note_version(event.version)
            return None
        assert isinstance(event, Started | Tokens)
        return self._transcript.start(event) if isinstance(event, Started) else self._transcript.advance(event)

    def _results_from(self, written: object) -> Iterator[object]:
        """All that the formatter writes for an event, from the first of it on."""
        return chain([written], self._transcript.finish()) if self._transcript.is_complete else iter([written])

    def _queue(self, event: Event) -> None:
        self._backlog.append(event)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _fall_behind(self, unwritten: Iterator[object] | None = None) -> None:
        if self._task is None:
            work = self._catch_up(unwritten)
            self._task = (
                asyncio.create_task(work) if self._owner is None else self._owner.run(asyncio.create_task, work)
            )

    async def _catch_up(self, unwritten: Iterator[object] | None) -> None:
        try:
            if unwritten is not None:
                await self._write_in_turn(unwritten)
            await self._work_off_backlog(0.0 if unwritten is None else monotonic() + SLICE_SECONDS)
        except BaseException as error:
            if self._task is not None:  # else it was `close` that cancelled it
                self._fail_with(error)
                self._outbox.flush_soon()

    async def _work_off_backlog(self, slice_ends: float) -> None:
        backlog, owner, shared = self._backlog, self._owner, self._shared
        while self._task is not None:
            if not backlog and not self._keeps_task:
                self._task, self._debt = None, 0.0
                return
            if not backlog:
                self._arrival = asyncio.get_running_loop().create_future()
                await self._arrival
                slice_ends = monotonic() + SLICE_SECONDS
            for event in unpacked([backlog.popleft()]):
                if monotonic() > slice_ends:
                    await shared.preparer.wait_for_loop()
                    slice_ends = monotonic() + SLICE_SECONDS
                if owner is not None and shared.trials.are_on:
                    await shared.trials.wait_for_turn(owner)
                await self._write_in_turn(self._results_from(self._read(event)))
                if self._task is None:
                    return
            if owner is not None and not (backlog and type(backlog[0]) is PackedEvents):
                shared.trials.note_caught_up(owner)

    async def _write_in_turn(self, results: Iterator[object]) -> None:
        owner = self._owner
        for written in results:
            while not self._keep(written):
                if owner is None:
                    written = await written  # type: ignore[misc]
                else:
                    self._keeps_task = True
                    written = await owner.wait_for(written)  # type: ignore[arg-type]
        if self._task is not None:
            self._send()
            self._outbox.flush_soon()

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
        if self._owner is not None:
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
            if self._shared.context.settings.reports_requests:
                self._outbox.summary(Summary(self._id, self._job.id, self._transcript.num_tokens))
            self._shared.end(self._id, None)

    def _fail_with(self, error: BaseException) -> None:
        if isinstance(error, _EngineError):
            status, message = error.args
        else:
            log.error("request %s failed in postprocessing", self._job.id, exc_info=error)
            is_filtered = self._shared.context.settings.output_filter  # and a message may quote the unfiltered text
            status, message = 500, f"postprocessing failed: {type(error).__name__ if is_filtered else describe(error)}"
        has_begun = self._job.stream and (self._num_events or self._num_delivered)
        write = self._error_in_stream if has_begun else self._job.describe_error
        try:
            ending = write(status, message) if self._owner is None else self._owner.run(write, status, message)
        except BaseException:
            log.exception("request %s: its formatter could not write the error", self._job.id)
            ending = Error(status, message)
        self._shared.end(self._id, ending)

    def _error_in_stream(self, status: int, message: str) -> Error:
        self._parts.clear()
        if not self._keep(self._job.formatter.error(status, message)):
            raise TypeError("a formatter's error method must not be async")
        return Error(status, message, b"".join(self._parts) or None)


class _EngineError(Exception):
    """The request fails through no fault of its formatter. The arguments are the status and the message."""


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
