"""The log and the traces of a real server, with a real collector's protocols on loopback."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tailrace.workers.router.request_log.otlp import OtlpTracer
from tailrace.workers.router.request_log.record import RequestRecord
from tests.grpc_worker.clients import engine, request
from tests.servers import wait_for
from tests.tailrace.replays import cut

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
KEY = {"authorization": "Bearer k"}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.answers = [], threading.Event()
        self.answers.set()

    def Export(self, batch, context):
        self.spans += [span for each in batch.resource_spans for scope in each.scope_spans for span in scope.spans]
        self.answers.wait()
        return otlp.ExportTraceServiceResponse()


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    collector.answers.set()
    server.stop(0)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_each_request_has_one_line_and_one_span_however_it_came_and_ended(collector):
    flags = "--enable-log-requests", "--log-format", "json", "--otlp-traces-endpoint", collector.url
    flags += "--api-key", "k", "--drain-timeout", 0.1, "--replay-step-ms", 5, "-O3"
    with engine(*flags, trace=[cut(" on" * 8000, 1)]) as server:
        ask = {"prompt": "a secret", "max_tokens": 3}
        answer = json.loads(server.ask("/v1/completions", ask, KEY | TRACEPARENT | {"x-request-id": "http"})[1])
        list(server.stub.Generate(request(request_id="grpc", max_tokens=2), metadata=[*(KEY | TRACEPARENT).items()]))
        server.ask("/v1/completions", ask, {"x-request-id": "no key"})
        server.ask("/pause", {}, KEY | {"x-request-id": "operator"})
        server.refusal(request())
        with socket.create_connection(("127.0.0.1", server.port)) as link:
            link.sendall(b"nonsense\r\n\r\n")
            link.recv(1)
        for name, rest in (b"half", b"9\r\n{"), (b"garbled", b"nonsense\r\n"):
            with socket.create_connection(("127.0.0.1", server.port)) as link:
                head = b"Authorization: Bearer k\r\nTransfer-Encoding: chunked\r\nX-Request-Id: " + name
                link.sendall(b"POST /v1/completions HTTP/1.1\r\n%b\r\n\r\n%b" % (head, rest))
        endless = ask | {"max_tokens": 8000, "stream": True}
        with server.open("/v1/completions", endless, KEY | {"x-request-id": "left"}) as response:
            response.readline()
        wait_for(lambda: '"left"' in server.log)
        counted = server.ask("/metrics", None, KEY)[1].decode()
        with server.open("/v1/completions", endless, KEY | {"x-request-id": "cut"}) as response:
            response.readline()
            server.process.send_signal(signal.SIGTERM)
            server.process.wait(30)
        log = server.log
    lines = [line for line in map(json.loads, log.splitlines()) if line["message"] == "request"]
    assert sorted((line["route"], line["x_request_id"] or "", line["status"]) for line in lines) == [
        ("", "", 400),
        ("/pause", "operator", 403),
        ("/v1/completions", "cut", 503),
        ("/v1/completions", "garbled", 400),
        ("/v1/completions", "half", 499),
        ("/v1/completions", "http", 200),
        ("/v1/completions", "left", 499),
        ("/v1/completions", "no key", 401),
        ("_grpc/Generate", "", 401),
        ("_grpc/Generate", "grpc", 200),
    ]
    by_id = {line["x_request_id"]: line for line in lines}
    assert by_id["cut"]["generated_tokens"] > 0 and re.match(r"\d{4}-\d\d-\d\dT", by_id["cut"]["time"])
    assert re.search(r'request_failures_total{.*route="/v1/completions",status="401"} 1', counted)
    assert "--optimization-level" in json.loads(log.splitlines()[0])["message"]
    assert "secret" not in log + str(collector.spans)

    assert sorted(span.trace_id.hex() for span in collector.spans) == sorted(line["trace_id"] for line in lines)
    spans = {attributes(span).get("tailrace.x_request_id"): span for span in collector.spans}
    for span in spans["http"], spans["grpc"]:
        assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    told = attributes(spans["http"])
    assert (told["gen_ai.request.id"], told["gen_ai.usage.completion_tokens"]) == (answer["id"], 3)
    seconds = (spans["http"].end_time_unix_nano - spans["http"].start_time_unix_nano) / 1e9
    assert seconds == pytest.approx(by_id["http"]["total_seconds"], abs=1e-3)
    assert [name for name, span in spans.items() if span.status.code] == ["cut"]


def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_exit(collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    collector.answers.clear()
    tracer, record = OtlpTracer(collector.url, "m"), RequestRecord(route="/", status=200)
    tracer.trace(record, {}, 0.0)
    wait_for(lambda: collector.spans)
    for _ in range(20):
        tracer.trace(record, {}, 0.0)
    began = time.monotonic()
    tracer.close()
    assert len(collector.spans) == 1 and time.monotonic() - began < 20  # the SDK by itself waits for 30 s


def test_spans_go_over_http_unless_the_caller_samples_none(monkeypatch):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(data), None)
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        tracer = OtlpTracer(f"http://127.0.0.1:{server.server_port}/v1/traces", "m")
        for route, parent in ("/unsampled", f"00-{TRACE}-{PARENT}-00"), ("/orphan", "nonsense"):
            tracer.trace(RequestRecord(route=route, status=200), {"traceparent": parent}, 0.0)
        tracer.close()
        (span,) = wait_for(lambda: collector.spans)
    assert (attributes(span)["tailrace.route"], span.parent_span_id) == ("/orphan", b"")


def test_the_router_imports_no_opentelemetry_unless_asked():
    code = "import sys, tailrace.workers.router.__main__; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
