"""Sends a span of each request to an OpenTelemetry collector. This is imported only if the operator named one.

The SDK exports on a thread of its own from a bounded queue, and drops spans when that is full, so no request waits
for the collector. The span's name and its `gen_ai` attributes are those that vLLM's users query for.
"""

import os
import threading
import time
from collections.abc import Mapping

from opentelemetry.sdk.environment_variables import OTEL_EXPORTER_OTLP_PROTOCOL, OTEL_EXPORTER_OTLP_TRACES_PROTOCOL
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailrace.workers.router.request_log.record import RequestRecord

_LAST_EXPORT_SECONDS = 1.0
_ATTRIBUTES = {
    "id": "gen_ai.request.id",
    "x_request_id": "tailrace.x_request_id",
    "route": "tailrace.route",
    "status": "tailrace.status",
    "replica": "tailrace.replica",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "prefill_seconds": "gen_ai.latency.time_in_model_prefill",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "total_seconds": "gen_ai.latency.e2e",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "cached_tokens": "tailrace.cached_tokens",
    "generated_tokens": "gen_ai.usage.completion_tokens",
    "preemptions": "tailrace.preemptions",
    "moves": "tailrace.moves",
    "reason": "tailrace.reason",
}


class OtlpTracer:
    """The `Tracer` of `--otlp-traces-endpoint`."""

    def __init__(self, endpoint: str, model: str) -> None:
        resource = Resource.create({SERVICE_NAME: "tailrace"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("tailrace")
        self._propagator = TraceContextTextMapPropagator()
        self._model = model

    def trace(self, record: RequestRecord, headers: Mapping[str, str], age_seconds: float) -> str:
        attributes = {key: value for name, key in _ATTRIBUTES.items() if (value := getattr(record, name)) is not None}
        attributes["gen_ai.response.model"] = self._model
        if record.first_token_seconds is not None:
            attributes["gen_ai.latency.time_in_model_decode"] = record.total_seconds - record.first_token_seconds
        began, parent = time.time_ns() - int(age_seconds * 1e9), self._propagator.extract(headers)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes, start_time=began)
        if record.status >= 500:  # by OpenTelemetry's conventions, a client's mistake is no error of a server's span
            span.set_status(StatusCode.ERROR, record.reason)
        span.end(began + int(record.total_seconds * 1e9))
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """On a thread, since the SDK would wait half a minute for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(OTEL_EXPORTER_OTLP_TRACES_PROTOCOL) or os.environ.get(OTEL_EXPORTER_OTLP_PROTOCOL)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if not endpoint.startswith(("http://", "https://")):
            raise ValueError("with http/protobuf, --otlp-traces-endpoint is a URL such as http://HOST:4318/v1/traces")
        return over_http.OTLPSpanExporter(endpoint)
    if protocol and protocol != "grpc":
        raise ValueError(f"{OTEL_EXPORTER_OTLP_TRACES_PROTOCOL} must be grpc or http/protobuf, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=endpoint.startswith("grpc://") or None)
