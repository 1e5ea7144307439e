"""A postprocess worker, without its sockets: requests become jobs, and their logs become responses.

It holds nothing that a request and its log cannot rebuild, so it may be killed at any moment.
"""

import asyncio
import inspect
import logging
from functools import partial

from msgspec.structs import replace

from tailrace.ipc.blame import NOBODY
from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Events, Submit, unpacked
from tailrace.ipc.pool import MAX_SHORT_BODY_BYTES, Assign, Cancel
from tailrace.workers.blame import blamed
from tailrace.workers.job import Call, Context, Job, RefusalError, Reply
from tailrace.workers.limits import check_job
from tailrace.workers.outbox import Outbox
from tailrace.workers.preparing import Place, Preparer, WrongPlace, prepare_on_loop, require
from tailrace.workers.response import Response, describe
from tailrace.workers.routes import find_handler

log = logging.getLogger(__name__)
_MAX_SLICED_BODY_BYTES = 2**21  # decoding a body cannot pause


class Worker:
    """Takes requests from the router and events from the scheduler, and keeps a `Response` for each open request."""

    def __init__(self, context: Context, outbox: Outbox, note: memoryview) -> None:
        self.preparer = Preparer(note)
        self._context = context
        self._outbox = outbox
        self._note = note
        self._preparing: dict[int, asyncio.Task[None]] = {}
        self._processed: dict[int, Call] = {}
        self._responses: dict[int, Response] = {}
        self._is_flush_due = False

    def handle(self, message: Assign | Cancel | Events) -> None:
        if isinstance(message, Events):
            self._outbox.note_step(message.sent_at)
            responses = self._responses
            for event in unpacked(message.events):
                if response := responses.get(event.request_id):
                    response.take(event)
        elif isinstance(message, Cancel):
            self._forget(message.request_id)
        elif self._context.plugins.processors:
            self._preparing[message.request_id] = asyncio.create_task(self._process_and_accept(message))
        else:
            self._accept(message, Call(message))
        self._flush()

    async def _process_and_accept(self, assign: Assign) -> None:
        call = self._processed[assign.request_id] = Call(assign)
        try:
            await blamed(self._process(call), self._note, assign.request_id)
            if self._preparing.pop(assign.request_id, None):
                self._accept(assign, call)
        except BaseException as error:
            if self._preparing.pop(assign.request_id, None):
                self._refuse(assign, error)
        self._flush()

    async def _process(self, call: Call) -> None:
        for process in self._context.plugins.processors:
            if inspect.isawaitable(result := process(call, self._context)):
                await result

    def _accept(self, assign: Assign, call: Call) -> None:
        self._note[0] = assign.request_id
        try:
            self._begin(assign, call, prepare_on_loop(partial(self._prepare, call)))
        except WrongPlace as wrong:
            self._preparing[assign.request_id] = asyncio.create_task(self._accept_off_loop(assign, call, wrong.place))
        except BaseException as error:
            self._refuse(assign, error)
        finally:
            self._note[0] = NOBODY

    async def _accept_off_loop(self, assign: Assign, call: Call, place: Place) -> None:
        try:
            job = await self.preparer.run(partial(self._prepare, call), assign.request_id, len(assign.body), place)
            if self._preparing.pop(assign.request_id, None):
                self._outbox.prepared(assign.request_id)
                self._begin(assign, call, job)
        except BaseException as error:
            if self._preparing.pop(assign.request_id, None) or assign.request_id in self._responses:
                self._refuse(assign, error)
        self._flush()

    def _prepare(self, call: Call) -> Job | Reply:
        if (num_bytes := len(call.raw_body)) > MAX_SHORT_BODY_BYTES:
            require(Place.SLICED if num_bytes <= _MAX_SLICED_BODY_BYTES else Place.UNSLICED)
        job = find_handler(call.route)(call, self._context)
        if isinstance(job, Job):
            for adapt in call.adapters:
                adapt(job)
            try:
                check_job(job, self._context.model)
            except ValueError as error:
                refusal = job.describe_error(400, str(error))
                raise RefusalError(refusal.status, refusal.message, refusal.data) from None
        return job

    def _begin(self, assign: Assign, call: Call, job: Job | Reply) -> None:
        request_id, outbox = assign.request_id, self._outbox
        if isinstance(job, Reply):
            outbox.head(request_id, job.content_type)
            outbox.data(request_id, 0, job.data)
            self._end(request_id, None)
            return
        sampling = job.sampling
        if sampling.logprobs is None and (job.formatter.needs_logprobs or job.num_samples > job.n):
            sampling = replace(sampling, logprobs=0)
        num_tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
        log.debug("request %s: %d prompt tokens, X-Request-Id %r", job.id, num_tokens, call.headers.get("x-request-id"))
        self._responses[request_id] = Response(
            assign, call, job, self._context, outbox, self._note, self._end, self._flush_soon
        )
        submit = Submit(request_id, assign.epoch, job.prompts, job.num_samples, sampling, job.cache_salt)
        submit.is_kv_producer, submit.kv_producer = job.is_kv_producer, job.kv_producer
        outbox.to_scheduler(submit)

    def _refuse(self, assign: Assign, error: BaseException) -> None:
        if isinstance(error, RefusalError):
            self._end(assign.request_id, error.error)
        elif isinstance(error, ValueError):
            self._end(assign.request_id, Error(400, describe(error).partition(": ")[2]))
        else:
            log.error("request %s could not be prepared", assign.key, exc_info=error)
            self._end(assign.request_id, Error(500, f"the request could not be prepared: {describe(error)}"))

    def _end(self, request_id: int, error: Error | None) -> None:
        self._forget(request_id)
        self._outbox.end(request_id, error)

    def _forget(self, request_id: int) -> None:
        if task := self._preparing.pop(request_id, None):
            task.cancel()
        if response := self._responses.pop(request_id, None):
            response.close()
        if call := self._processed.pop(request_id, None):
            for clean in call.cleanups:
                clean()

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        self._outbox.flush(len(self._responses) + len(self._preparing))
