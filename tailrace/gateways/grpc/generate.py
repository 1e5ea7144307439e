"""`Generate` and `Abort`. A stream ends with a `complete` for each choice, or with an error status; never silently."""

import asyncio
from collections import defaultdict
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.connection import Connection
from tailrace.gateways.answers import Answers, naming_headers
from tailrace.gateways.stream import Stream
from tailrace.gateways.transit import Holding, Transit
from tailrace.ipc import priority
from tailrace.ipc.client import Error
from tailrace.ipc.frames import unframe
from tailrace.ipc.settings import Settings

_ROUTE = "_grpc/Generate"
_ABORTED = 499
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.RESOURCE_EXHAUSTED,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_MAX_ABORT_NOTICES = 4096
_UNREADABLE = Error(400, "the request is not a GenerateRequest")


async def fail(context: Any, error: Error) -> None:
    await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), error.message[:2000])


def headers_of(context: Any) -> dict[bytes, bytes]:
    return {name.encode(): value.encode() for name, value in context.invocation_metadata() if isinstance(value, str)}


class Generations:
    """Relays each `Generate` call to the router, and keeps the open ones so that `Abort` can find them by id."""

    def __init__(self, settings: Settings, connection: Connection, answers: Answers) -> None:
        self._answers = answers
        self._settings = settings
        self._connection = connection
        self._transit = Transit(settings)
        self._open: defaultdict[str, dict[Stream, str]] = defaultdict(dict)  # by the client's id: each with its peer

    async def generate(self, data: bytes, context: Any) -> None:
        try:
            request_id, n, num_prompt_tokens = _peek(data)
        except DecodeError:
            self._answers.report(_ROUTE, headers_of(context), _UNREADABLE)
            return await fail(context, _UNREADABLE)
        task, limit = asyncio.current_task(), self._settings.max_unread_bytes
        assert task is not None
        holding = Holding(self._transit, task.cancel)
        headers = naming_headers({b"x-request-id": request_id.encode()} | headers_of(context))
        headers |= {name: value for name, value in context.invocation_metadata() if name in priority.HEADERS}
        stream = Stream(self._connection, _ROUTE, {"protobuf": data}, headers, limit, holding)
        self._open[request_id][stream] = context.peer()
        try:
            completed = await _relay(stream, context)
        finally:
            stream.abort()
            holding.close()
            del self._open[request_id][stream]
            if not self._open[request_id]:
                del self._open[request_id]
        if stream.error and stream.error.status != _ABORTED:
            await fail(context, stream.error)
        for index in sorted(set(range(min(n, _MAX_ABORT_NOTICES))) - completed):
            aborted = pb.GenerateComplete(index=index, finish_reason="abort", prompt_tokens=num_prompt_tokens)
            await context.write(pb.GenerateResponse(complete=aborted).SerializeToString())
        return None

    async def abort(self, request: Any, context: Any) -> Any:
        """Where two clients have chosen one id, each aborts its own."""
        for request_id in request.request_ids:
            streams = self._open.get(request_id, {})
            for stream in [stream for stream, peer in streams.items() if peer == context.peer()] or list(streams):
                stream.abort()
        return pb.AbortResponse()


def _peek(data: bytes) -> tuple[str, int, int]:
    request = pb.GenerateRequest.FromString(data)
    return request.request_id, request.sampling_params.n or 1, len(request.tokenized.input_ids)


async def _relay(stream: Stream, context: Any) -> set[int]:
    """Returns the choices that were completed."""
    completed, has_ended = set(), False
    while not has_ended:
        data = await stream.read()
        has_ended = stream.has_ended  # as of this read: more can come during any write
        for message, completes in unframe(data):
            await context.write(message)
            if completes is not None:
                completed.add(completes)
    return completed
