"""A request's result, which is also its future and its stream.

It changes only in the thread or task that waits on it or iterates over it, one step at a time.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

import msgpack
import msgspec

from tailrace.api.sampling import SamplingParams
from tailrace.api.session import ABORTED, Ticket
from tailrace.errors import exception_for
from tailrace.ipc.deltas import Added, Begun, Counted, Postprocessed, Record
from tailrace.plugins.trtllm import with_attributes
from tailrace.plugins.trtllm_results import GenerationResultBase

_decode = msgspec.msgpack.Decoder(Record).decode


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
        post_process: Callable[[GenerationResultBase], Any] | None,
    ) -> None:
        super().__init__(ticket.number, sampling_params, sampling_params.n)
        self.request_id = ticket.number
        self.prompt = prompt if isinstance(prompt, str) else None
        self.prompt_token_ids = prompt if isinstance(prompt, list) else []  # a text's are known from the first step on
        self.error: str | None = None
        self.formatted_diff = b""  # what an `output_formatter` wrote in the latest step
        self._formatted = bytearray() if is_formatted else None
        self._ticket = ticket
        self._owner = owner  # its engine stays up while this needs it
        self._streaming = streaming
        self._post_process = post_process
        self._keeps_text = sampling_params.detokenize
        self._end_id = sampling_params.end_id
        self._failure: BaseException | None = None
        self._is_aborted = False
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def finished(self) -> bool:
        """Of a stream: whether the latest step was its last."""
        while not self._streaming and self._ticket.has_ended and self._step():
            pass
        return self._done

    @property
    def formatted(self) -> bytes:
        """All that the request's `output_formatter` has written."""
        return bytes(self._formatted or b"")

    def result(self, timeout: float | None = None) -> Self:
        """After a `TimeoutError` the request is still running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._done:
            if not self._step() and not self._ticket.wait(deadline and max(0.0, deadline - time.monotonic())):
                raise TimeoutError(f"request {self.id} has not finished within {timeout} s")
        return self._checked()

    async def aresult(self, timeout: float | None = None) -> Self:
        async with asyncio.timeout(timeout):
            while not self._done:
                if not self._step():
                    await self._ticket.wait_async()
        return self._checked()

    def abort(self) -> None:
        """Choices that have not finished yet finish as "cancelled"."""
        self._is_aborted = True
        self._ticket.abort()

    def aborted(self) -> bool:
        return self._is_aborted

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        while not self._step():
            if self._done:
                self._checked()
                raise StopIteration
            self._ticket.wait()
        return self._checked()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        while not self._step():
            if self._done:
                self._checked()
                raise StopAsyncIteration
            await self._ticket.wait_async()
        return self._checked()

    def _checked(self) -> Self:
        if self._failure is not None:
            raise self._failure
        return self

    def _step(self) -> bool:
        """False if no step has arrived."""
        with self._lock:
            ticket = self._ticket
            has_ended = ticket.has_ended
            while ticket.chunks and not self._done:
                if self._read(ticket.chunks.popleft()):
                    return True
            if self._done or not has_ended:
                return False
            self._end()
            return True

    def _read(self, data: bytes) -> bool:
        if self._formatted is not None:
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
            self._run_post_processor(self._post_process)
        return is_step

    def _apply(self, record: Record) -> None:
        if type(record) is Added:
            if not self._keeps_text:
                record.text = ""
            if self._end_id is not None and record.stop_reason == self._end_id:
                record.stop_reason = None
            self._add(record)
        elif type(record) is Postprocessed:
            self.outputs[0]._postprocess_result = with_attributes(record.result) if record.is_object else record.result
        elif type(record) is Counted:
            self.cached_tokens, self._done, self._owner = record.cached_tokens, True, None

    def _run_post_processor(self, post_process: Callable[[GenerationResultBase], Any]) -> None:
        try:
            self.outputs[0]._postprocess_result = post_process(self)
        except Exception as error:
            self._ticket.abort()
            self._fail(error)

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
        self._done, self._owner = True, None

    def _fail(self, failure: BaseException) -> None:
        self._failure, self.error, self._done, self._owner = failure, str(failure), True, None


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
