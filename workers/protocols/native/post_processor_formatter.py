"""Runs a TensorRT-LLM post-processor as a formatter. Only what it returns is sent, and as plain data."""

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from tailrace.ipc.codec import encode
from tailrace.ipc.deltas import Added, Postprocessed
from tailrace.plugins.formatter import Delta, Formatter, Usage
from tailrace.plugins.trtllm import fields_of, is_object
from tailrace.plugins.trtllm_results import GenerationResultBase
from tailrace.workers.protocols.native.formatter import NativeFormatter

_encode_result = msgspec.msgpack.Encoder(enc_hook=fields_of).encode


class PostProcessorFormatter(Formatter):
    """Calls it once a step of a stream, or once for a whole response. `_done` is true in the last call alone."""

    content_type = NativeFormatter.content_type

    def __init__(self, native: NativeFormatter, result: GenerationResultBase, call: Callable[[], Any]) -> None:
        self._native = native
        self._result = result
        self._call = call
        self._num_unfinished = len(result.outputs)

    def start(self) -> bytes:
        self._native.request = self.request
        self._result._begun = self._native.begun()
        return self._native.start()

    def format(self, delta: Delta) -> bytes | Awaitable[bytes] | None:
        added = self._native.gather(delta)
        if added is None:
            return None
        if added.stop_reason is not None and added.stop_reason == self._result.sampling_params.get("end_id"):
            added.stop_reason = None
        self._result._add(added)
        ending = b""
        if added.finish_reason is not None:
            self._num_unfinished -= 1
            ending = encode(Added(added.index, "", [], added.finish_reason, added.stop_reason))
        if not self._num_unfinished or self._native.interval == math.inf:
            return ending  # the last call waits for the usage
        return self._post_process(ending, b"")

    def finish(self, usage: Usage) -> bytes | Awaitable[bytes]:
        self._result._done, self._result.cached_tokens = True, usage.cached_tokens
        return self._post_process(b"", self._native.finish(usage))

    def _post_process(self, before: bytes, after: bytes) -> bytes | Awaitable[bytes]:
        value = self._call()
        if type(value) is not list and inspect.isawaitable(value):
            return self._write_later(before, value, after)
        return self._write(before, value, after)

    async def _write_later(self, before: bytes, value: Awaitable[Any], after: bytes) -> bytes:
        return self._write(before, await value, after)

    def _write(self, before: bytes, value: Any, after: bytes) -> bytes:
        try:
            record = _encode_result(Postprocessed(value, type(value) is not list and is_object(value)))
        except TypeError as error:
            raise TypeError(f"the post-processor's result cannot leave the worker: {error}") from None
        self._result._begin_step()
        return before + record + after
