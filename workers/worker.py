"""A postprocess worker, without its sockets: requests become jobs, and their logs become responses.

It holds nothing that a request and its log cannot rebuild, so it may be killed at any moment.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tailrace.ipc import pool
from tailrace.ipc.blame import LOOP, NOBODY
from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Events, Submit, TokenColumns
from tailrace.ipc.generation import Sampling
from tailrace.ipc.pool import MAX_SHORT_BODY_BYTES, Adapters, Assign, Cancel, Grant, Placement, RoutingInfo, ToWorker
from tailrace.ipc.priority import is_background
from tailrace.workers.account import DECODED_BODY, IMAGES, Account, reserve
from tailrace.workers.blame import Blame, Owner
from tailrace.workers.cost import Cost, cost_of, decoded_size, likely_size, num_certain_tokens, results_size
from tailrace.workers.enforcement import enforce_filters
from tailrace.workers.job import Call, Context, Job, PoolingJob, RefusalError, Reply
from tailrace.workers.limits import check_job
from tailrace.workers.lora import choose_adapter, refuse_adapter
from tailrace.workers.one_pass import read_columns
from tailrace.workers.outbox import Outbox
from tailrace.workers.pooling_response import PoolingResponse
from tailrace.workers.prefixes import hash_prefixes
from tailrace.workers.preparing import Place, Preparer, WrongPlace, prepare_on_loop, require
from tailrace.workers.priority import read_priority
from tailrace.workers.response import Response, Shared, describe
from tailrace.workers.routes import check_task, find_handler
from tailrace.workers.submission import Submission
from tailrace.workers.trials import Trials

log = logging.getLogger(__name__)
_MAX_SLICED_BODY_BYTES = 2**21  # decoding a body cannot pause
_ONE_STEP = Sampling(max_tokens=1)  # so that no step is planned behind the one that pools a prompt

Prepared = tuple[Job, Cost] | PoolingJob | Reply


@dataclass(slots=True)
class _Open:
    assign: Assign
    call: Call
    account: Account
    owner: Owner | None = None  # from its first call of a plugin on
    task: asyncio.Task[None] | None = None  # while it is on its way to the scheduler, off the loop
    priority: int = 0
    submission: Submission | None = None  # once it is prepared


class Worker:
    """Takes requests from the router and events from the scheduler, and keeps a `Response` for each open request.

    It runs on a `BlamingLoop`.
    """

    def __init__(self, context: Context, outbox: Outbox, note: memoryview) -> None:
        self.preparer = Preparer(note)
        self.blame = Blame(note)
        self._context = context
        self._outbox = outbox
        self._note = note
        self._trials = Trials(note)
        self._shared = Shared(context, outbox, self.preparer, self._trials, self._end)
        self._open: dict[int, _Open] = {}
        self._responses: dict[int, Response | PoolingResponse] = {}  # of those that are prepared
        self._by_log: dict[int, Submission] = {}  # of those that a scheduler has
        outbox.count_open = self._open.__len__

    def placements(self) -> Iterator[Placement]:
        """Of the requests that were submitted to a scheduler, unless the router has said that it died."""
        return filter(None, (request.assign.placement for request in self._open.values() if request.submission))

    def handle(self, message: ToWorker | Events) -> None:
        if isinstance(message, Events):
            self._outbox.note_step(message.sent_at)
            by_log = self._by_log
            for event in message.events:
                if isinstance(event, TokenColumns):
                    read_columns(event, by_log, self._context, self._outbox)
                elif submission := by_log.get(event.request_id):
                    submission.take(event)
        elif isinstance(message, pool.Placed):
            if request := self._open.get(message.request_id):
                request.assign.placement = message.placement
                if request.submission and message.placement:
                    self._place(request.submission, message.placement)
        elif isinstance(message, Cancel):
            self._forget(message.request_id)
        elif isinstance(message, Grant):
            if request := self._open.get(message.request_id):
                request.account.on_grant(message.num_bytes)
        elif isinstance(message, Adapters):
            self._context.note_adapters(message.folders)
        elif isinstance(message, Assign):
            account = Account(message, self._context.settings.request_memory_bytes, self._outbox.claim)
            request = self._open[message.request_id] = _Open(message, Call(message), account)
            if self._context.plugins.processors:
                self._go_on(request, self._process_and_accept)
            else:
                self._accept(request)
        self._outbox.flush()

    def _go_on(self, request: _Open, step: Callable[[_Open], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await step(request)
            except BaseException as error:
                if request.assign.request_id in self._open:  # else it was `_forget` that cancelled it
                    self._refuse(request.assign, error)
            self._outbox.flush()

        request.task = asyncio.create_task(guarded())

    def _owner_of(self, request: _Open) -> Owner:
        if request.owner is None:
            request.owner = Owner(self.blame, request.assign.request_id)
            self._trials.enrol(request.owner, request.assign.trial)
        return request.owner

    async def _process_and_accept(self, request: _Open) -> None:
        owner = self._owner_of(request)
        request_id, decode = request.assign.request_id, partial(_decode_body, request)
        try:
            prepare_on_loop(decode)
        except WrongPlace as wrong:
            await self.preparer.run(decode, request_id, len(request.assign.body), wrong.place)
        await self._trials.wait_for_turn(owner)
        await owner.wait_for(owner.run(asyncio.create_task, self._process(request.call)))
        if request_id in self._open:  # a processor may have swallowed its cancellation
            self._accept(request)

    async def _process(self, call: Call) -> None:
        for process in self._context.plugins.processors:
            if inspect.isawaitable(result := process(call, self._context)):
                await result

    def _accept(self, request: _Open) -> None:
        self._note[LOOP] = request.assign.request_id
        try:
            prepared = prepare_on_loop(partial(self._prepare, request))
            if request.account.is_covered:
                self._begin(request, prepared)
            else:
                self._go_on(request, partial(self._claim_and_begin, prepared=prepared))
        except WrongPlace as wrong:
            self._go_on(request, partial(self._accept_off_loop, place=wrong.place))
        except BaseException as error:
            self._refuse(request.assign, error)
        finally:
            self._note[LOOP] = NOBODY

    async def _accept_off_loop(self, request: _Open, place: Place) -> None:
        request_id, num_bytes = request.assign.request_id, len(request.assign.body)
        prepared = await self.preparer.run(partial(self._prepare, request), request_id, num_bytes, place)
        self._outbox.prepared(request_id)
        await self._claim_and_begin(request, prepared)

    async def _claim_and_begin(self, request: _Open, prepared: Prepared) -> None:
        if not request.account.is_covered:
            await asyncio.wrap_future(request.account.claim())
        request.task = None
        self._begin(request, prepared)

    def _prepare(self, request: _Open) -> Prepared:
        call, account = request.call, request.account
        _decode_body(request)
        handler = find_handler(call.route)
        check_task(call.route, self._context)
        with account:
            job = handler(call, self._context)
        if isinstance(job, Reply):
            return job
        if isinstance(job, PoolingJob):
            assert self._context.model.pooling is not None
            refuse_adapter(call)
            request.priority = read_priority(call, self._context.settings)
            account.enter("its results", results_size(job, self._context.model.pooling))
            return job
        for edit in call.job_edits:
            edit(job)
        choose_adapter(job, call, self._context)
        try:
            request.priority = read_priority(call, self._context.settings)
            check_job(job, self._context.model)
            enforce_filters(job, call, self._context)
            cost = cost_of(job)
            if not vars(call).get("body"):  # the handler has let go of it
                account.enter(DECODED_BODY, 0)
            account.enter(IMAGES, cost.images)
            account.enter("its prompts and choices", cost.inputs + cost.echoes)
            account.enter("the logprobs of its prompts", cost.prompt_logprobs)
            account.check_output(num_certain_tokens(job, self._context.model.max_model_len), cost.per_token)
        except ValueError as error:
            refusal = job.describe_error(400, str(error))
            raise RefusalError(refusal.status, refusal.message, refusal.data) from None
        return job, cost

    def _begin(self, request: _Open, prepared: Prepared) -> None:
        assign, call, outbox = request.assign, request.call, self._outbox
        request_id = assign.request_id
        if isinstance(prepared, Reply):
            outbox.head(request_id, prepared.content_type)
            outbox.data(request_id, 0, prepared.data)
            self._end(request_id, None)
            return
        if self._context.settings.reports_requests:
            outbox.summary(
                pool.Summary(request_id, prepared.id if isinstance(prepared, PoolingJob) else prepared[0].id)
            )
        if isinstance(prepared, PoolingJob):
            if request.owner is not None:
                self._trials.note_caught_up(request.owner)
            submit = Submit(request_id, assign.epoch, prepared.prompts, 1, _ONE_STEP, prepared.cache_salt)
            self._submit(request, Submission(submit, outbox), PoolingResponse(request_id, prepared, self._shared))
            return
        job, cost = prepared
        num_tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
        log.debug("request %s: %d prompt tokens, X-Request-Id %r", job.id, num_tokens, call.headers.get("x-request-id"))
        job.runs_user_code |= self._context.plugins.is_user_code(type(job.formatter))
        owner = self._owner_of(request) if job.runs_user_code else None
        if owner is None and request.owner is not None:  # its processors were all the plugins that it runs
            self._trials.note_caught_up(request.owner)
        sampling = job.sampling
        if sampling.logprobs != job.num_top_logprobs:
            sampling = replace(sampling, logprobs=job.num_top_logprobs)
        submit = Submit(request_id, assign.epoch, job.prompts, job.num_samples, sampling, job.cache_salt)
        submit.is_kv_producer, submit.kv_producer, submit.adapter = job.is_kv_producer, job.kv_producer, job.adapter
        submit.num_delivered = assign.num_delivered
        submission = Submission(submit, outbox, runs_user_code=job.runs_user_code)
        response = Response(assign, call, job, cost, request.account, owner, self._shared, submission)
        self._submit(request, submission, response)

    def _submit(self, request: _Open, submission: Submission, response: Response | PoolingResponse) -> None:
        request_id, submit, settings = request.assign.request_id, submission.submit, self._context.settings
        self._responses[request_id], request.submission, submission.reader = response, submission, response.take
        submit.priority = request.priority
        if placement := request.assign.placement:
            self._place(submission, placement)
            return
        has_choice_of_caches = settings.data_parallel_size > 1 and settings.enable_prefix_caching
        prefixes = hash_prefixes(submit) if has_choice_of_caches else []
        self._outbox.ask_for_placement(
            RoutingInfo(request_id, len(submit.prompts) * submit.n, prefixes, is_background(submit.priority))
        )

    def _place(self, submission: Submission, placement: Placement) -> None:
        self._stop_reading(submission)
        self._by_log[placement.log_id] = submission
        submission.send_to(placement)

    def _stop_reading(self, submission: Submission) -> None:
        if submission.placement:
            del self._by_log[submission.placement.log_id]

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
        if (request := self._open.pop(request_id, None)) is None:
            return
        request.account.close()
        if request.task is not None:
            request.task.cancel()
        if response := self._responses.pop(request_id, None):
            response.close()
        if request.submission:
            self._stop_reading(request.submission)
            del request.submission.reader  # which points back at it: without the cycle, all is freed at once
        if request.owner is not None:
            self._trials.dismiss(request.owner)
            for clean in request.call.cleanups:
                request.owner.run(clean)


def _decode_body(request: _Open) -> None:
    call = request.call
    with request.account:
        if (num_bytes := len(call.raw_body)) > MAX_SHORT_BODY_BYTES:
            require(Place.SLICED if num_bytes <= _MAX_SLICED_BODY_BYTES else Place.UNSLICED)
            reserve(DECODED_BODY, likely_size(call))
        reserve(DECODED_BODY, decoded_size(call))
