"""A request's result, which is also its future and its stream.

It changes only in the thread or task that waits on it or iterates over it, one step at a time. That thread can
be interrupted anywhere, so the result is a function of its chunks, which are kept until it is finished. A chunk counts
as read from one assignment on, and a reader that finds another half read builds the result again from the first.
"""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

import msgpack
import msgspec

from tailrace.api.cancellation import call_if_task_ends_cancelled
from tailrace.api.postprocessors import Local, StartLocal
from tailrace.api.sampling import SamplingParams
from tailrace.api.session import ABORTED, FORKED, Ticket
from tailrace.errors import exception_for
from tailrace.ipc.deltas import WITHHELD_ID, Added, Begun, Counted, Postprocessed, Record
from tailrace.ipc.generation import LAUNCH_VERSION
from tailrace.plugins.trtllm import with_attributes
from tailrace.plugins.trtllm_results import CompletionOutput, GenerationResultBase

_decode = msgspec.msgpack.Decoder(Record).decode
_ONLY_WHILE_OPEN = ("_ticket", "_owner", "_lock", "_start_post_processor", "_post_process")


class RequestOutput(GenerationResultBase):
    """Wait for it with `result` or `await`, or iterate over it to get each step of a stream."""

    def __init__(
        self,
        ticket: Ticket,
        prompt: str | list[int] | None,
        sampling_params: SamplingParams,
        *,
        owner: object,
        streaming: bool,
        is_formatted: bool,
        post_process: Local | None = None,
        start_post_processor: StartLocal | None = None,  # in its place, for one that can begin again after Ctrl-C
    ) -> None:
        super().__init__(ticket.number, sampling_params, sampling_params.n)
        self.request_id = ticket.number
        self.prompt = prompt if isinstance(prompt, str) else None
        self.prompt_token_ids = prompt if isinstance(prompt, list) else []  # a text's are known from the first step on
        self._ticket = ticket
        self._owner = owner  # its engine stays up while this needs it
        self._streaming = streaming
        self._is_formatted = is_formatted
        self._start_post_processor: Callable[[], Local | None] = start_post_processor or (lambda: post_process)
        self._keeps_text = sampling_params.detokenize
        self._end_id = sampling_params.end_id
        self._is_aborted = False
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._num_begun = self._num_read = 0  # of the chunks, with the end as the last; unequal while one is half read
        self._owed_step: int | None = None  # `_num_read` after a step that was read for a loop, until the loop has it
        self._clear()
        ticket.reader = weakref.ref(self)

    def __getstate__(self) -> dict[str, Any]:
        if not self.finished:
            raise TypeError(f"request {self.id} has not finished: wait for its result() before you pickle or copy it")
        return vars(self) | dict.fromkeys(_ONLY_WHILE_OPEN)

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def finished(self) -> bool:
        """Of a stream: whether the latest step was its last."""
        self._leave_parent()
        while not self._is_whole and not self._streaming and self._ticket.has_ended:
            self._step()
        return self._is_whole

    @property
    def num_cached_tokens(self) -> int:
        """vLLM's name."""
        return self.cached_tokens

    @property
    def formatted(self) -> bytes:
        """All that the request's `output_formatter` has written."""
        return bytes(self._formatted)

    def result(self, timeout: float | None = None) -> Self:
        """After a `TimeoutError` the request is still running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._is_whole:
            if not self._step() and not self._wait(deadline and max(0.0, deadline - time.monotonic())):
                raise TimeoutError(f"request {self.id} has not finished within {timeout} s")
        return self._checked()

    async def aresult(self, timeout: float | None = None) -> Self:
        async with asyncio.timeout(timeout):
            while not self._is_whole:
                if not self._step():
                    await self._wait_async()
        return self._checked()

    def abort(self) -> None:
        """Choices that have not finished yet finish as "cancelled"."""
        self._is_aborted = True
        if not self._is_whole:
            self._ticket.abort()

    def aborted(self) -> bool:
        return self._is_aborted

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __getitem__(self, index: int) -> Self:
        """vLLM gives a list even for one prompt, so its scripts begin with `[0]`."""
        return [self][index]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        while not self._take_step():
            if self._is_whole:
                self._checked()
                raise StopIteration
            self._wait()
        self._checked()._owed_step = None
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        while not self._take_step():
            if self._is_whole:
                self._checked()
                raise StopAsyncIteration
            await self._wait_async()
        self._checked()._owed_step = None
        return self

    def _as_list_of_one(self) -> Self:
        """Of a finished result. A script for vLLM loops over it, and would otherwise pass over it in silence."""
        self._owed_step = self._num_read
        return self

    @property
    def _is_whole(self) -> bool:
        return self._done and self._num_begun == self._num_read

    def _checked(self) -> Self:
        if self._failure is not None:
            raise self._failure
        return self

    def _wait(self, seconds: float | None = None) -> bool:
        return self._ticket.wait(self._num_read, seconds)

    async def _wait_async(self) -> None:
        try:
            await self._ticket.wait_async(self._num_read)
        except asyncio.CancelledError:
            call_if_task_ends_cancelled(self.abort)
            raise

    def _take_step(self) -> bool:
        return self._owed_step == self._num_read or self._step(is_for_loop=True)

    def _step(self, *, is_for_loop: bool = False) -> bool:
        """False if no step has arrived."""
        if self._is_whole:
            return False
        self._leave_parent()
        with self._lock:
            if self._num_begun != self._num_read:
                self._rebuild()
            ticket, is_step = self._ticket, False
            while not is_step and not self._done and (ticket.has_ended or self._num_read < len(ticket.chunks)):
                self._num_begun = self._num_read + 1
                is_step = self._read(self._num_read)
                self._owed_step = self._num_begun if is_step and is_for_loop else None
                self._num_read = self._num_begun
            if self._done:
                self._owner = None
                ticket.chunks.clear()
            return is_step

    def _leave_parent(self) -> None:
        """A forked child has what had arrived, but neither the thread that brings more nor one that held the lock."""
        if self._pid != os.getpid() and not self._is_whole:
            if not self._ticket.has_ended:
                self._ticket.end(FORKED)
            self._lock, self._pid = threading.RLock(), os.getpid()

    def _clear(self) -> None:
        self.error: str | None = None
        self.weight_versions: tuple[str, ...] = ()  # of the weights that wrote it, in order; known at its end
        self.formatted_diff = b""  # what an `output_formatter` wrote in the latest step
        self._formatted = bytearray()
        self._failure: BaseException | None = None
        self._done = False
        self._post_process = self._start_post_processor()

    def _rebuild(self) -> None:
        for output in self.outputs:  # in place, since the caller may hold one
            CompletionOutput.__init__(output, output.index)
        self._clear()
        for index in range(self._num_read):
            self._read(index)
        self._num_begun = self._num_read

    def _read(self, index: int) -> bool:
        """Whether it was a step."""
        if index == len(self._ticket.chunks):
            self._end()
            return True
        data = self._ticket.chunks[index]
        if self._is_formatted:
            self.formatted_diff = data
            self._formatted += data
            return True
        self._begin_step()
        is_step = False
        for record in _records(data):
            if type(record) is Begun:
                self._begun, self.prompt_token_ids = record, record.prompt_token_ids
            else:
                is_step = True
                self._apply(record)
        if is_step and self._post_process is not None:
            try:
                self.outputs[0]._postprocess_result = self._post_process(self)
            except Exception as error:
                self._ticket.abort()
                self._fail(error)
        return is_step

    def _apply(self, record: Record) -> None:
        if type(record) is Added:
            if not self._keeps_text and WITHHELD_ID not in record.token_ids:  # or nothing of the answer would be left
                record.text = ""
            if self._end_id is not None and record.stop_reason == self._end_id:
                record.stop_reason = None
            self._add(record)
        elif type(record) is Postprocessed:
            self.outputs[0]._postprocess_result = with_attributes(record.result) if record.is_object else record.result
        elif type(record) is Counted:
            self.weight_versions = record.weight_versions or (LAUNCH_VERSION,)
            self.cached_tokens, self._done = record.cached_tokens, True

    def _end(self) -> None:
        """Of a request that sent no usage: it failed, was aborted, or has a formatter of its own."""
        self._begin_step()
        self.formatted_diff, error = b"", self._ticket.error
        if error is ABORTED:
            for output in self.outputs:
                output.finish_reason = output.finish_reason or "cancelled"
            if isinstance(self.outputs[0]._postprocess_result, list):
                self.outputs[0]._postprocess_result = []  # or a loop over frames would see the last ones twice
        elif error is not None:
            self._fail(exception_for(error.status, error.message))
        self._done = True

    def _fail(self, failure: BaseException) -> None:
        self._failure, self.error, self._done = failure, str(failure), True


def _records(data: bytes) -> Iterator[Record] | tuple[Record]:
    try:
        return (_decode(data),)
    except msgspec.DecodeError:
        return map(_decode, _split(data))


def _split(data: bytes) -> Iterator[memoryview]:
    """msgspec reads one value to a buffer, and cannot say where it ends."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    while (start := unpacker.tell()) < len(data):
        unpacker.skip()
        yield memoryview(data)[start : unpacker.tell()]
