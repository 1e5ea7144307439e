"""Which code answers which call. Calls that are not listed are UNIMPLEMENTED."""

import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from tailrace.connection import Connection
from tailrace.gateways.api_keys import ApiKeys
from tailrace.gateways.grpc.about import SERVICE, About
from tailrace.gateways.grpc.cache import Cache
from tailrace.gateways.grpc.generate import Generations
from tailrace.ipc.control import Start

_unary, _stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler


def handlers(start: Start, connection: Connection) -> list[Any]:
    about, cache = About(start, connection), Cache(connection)
    generations = Generations(start.settings, connection)
    keyed, free = ApiKeys(start.settings.api_key), ApiKeys([])
    engine = {
        "Generate": _method(_stream, generations.generate, None, keyed),
        "Abort": _method(_unary, generations.abort, pb.AbortRequest, keyed),
        "HealthCheck": _method(_unary, about.health_check, pb.HealthCheckRequest, free),
        "GetModelInfo": _method(_unary, about.model_info, pb.GetModelInfoRequest, keyed),
        "GetServerInfo": _method(_unary, about.server_info, pb.GetServerInfoRequest, keyed),
        "GetLoads": _method(_unary, about.loads, pb.GetLoadsRequest, keyed),
        "GetTokenizer": _method(_stream, about.tokenizer, common_pb2.GetTokenizerRequest, keyed),
        "FlushCache": _method(_unary, cache.flush, common_pb2.FlushCacheRequest, keyed),
        "SubscribeKvEvents": _method(_stream, cache.subscribe, common_pb2.SubscribeKvEventsRequest, keyed),
    }
    health = {
        "Check": _method(_unary, about.standard_check, HealthCheckRequest, free),
        "Watch": _method(_stream, about.standard_watch, HealthCheckRequest, free),
    }
    services = {SERVICE: engine, "grpc.health.v1.Health": health}
    return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]


def _method(kind: Callable[..., Any], answer: Callable[[Any, Any], Any], request_type: Any, keys: ApiKeys) -> Any:
    """With no `request_type`, the request is passed on as bytes."""

    async def guarded(request: Any, context: Any) -> Any:
        if not keys.admit(dict(context.invocation_metadata()).get("authorization", "").encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
        try:
            reply = answer(request, context)
            return await (_write_all(reply, context) if inspect.isasyncgen(reply) else reply)
        except ConnectionError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    return kind(guarded, request_type and request_type.FromString, _serialize)


async def _write_all(messages: AsyncIterator[Any], context: Any) -> None:
    async for message in messages:
        await context.write(message)


def _serialize(message: Any) -> bytes:
    return message if isinstance(message, bytes) else bytes(message.SerializeToString())
