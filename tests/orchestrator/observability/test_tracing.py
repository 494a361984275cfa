import contextlib
import contextvars
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from orchestrator.observability import request_ids, startup
from orchestrator.observability.monitor import Monitor
from tests.support.observed import finish_request
from wire_protocol.errors import RequestError, StartupError

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(startup, "FLUSH_SECONDS", 60)


@contextlib.contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    server.stop(None).wait()


def trace(monkeypatch, traceparent, work=finish_request, collector=http_collector):
    """The spans that reach a collector, by name."""
    exports, monitor = [], Monitor()

    def handle():
        request_ids.begin({"traceparent": traceparent, "X-Request-Id": "first"})
        work(monitor)

    with collector(exports) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        with startup.monitoring(monitor, log_requests=False):
            contextvars.Context().run(handle)
    resources = [resource for export in exports for resource in export.resource_spans]
    assert all(attributes(r.resource)["service.name"] == "twinpool" for r in resources)
    return {s.name: s for r in resources for scope in r.scope_spans for s in scope.spans}


def attributes(holder):
    return {a.key: a.value.string_value or a.value.int_value for a in holder.attributes}


@pytest.mark.parametrize(
    ("protocol", "collector"), [("http/protobuf", http_collector), ("grpc", grpc_collector)]
)
def test_the_phases_join_the_callers_trace(monkeypatch, protocol, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    spans = trace(monkeypatch, f"00-{TRACE}-{PARENT}-01", collector=collector)
    root = spans.pop("router")
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    assert root.end_time_unix_nano / 1e9 == pytest.approx(time.time(), abs=600)
    assert attributes(root)["twinpool.request_id"] == "first"
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    starts = {name: s.start_time_unix_nano - root.start_time_unix_nano for name, s in spans.items()}
    expected = {"queue": 0, "prefill": 125e6, "transfer": 375e6, "decode": 500e6}
    assert starts == pytest.approx(expected, abs=1e4)
    assert attributes(spans["transfer"])["twinpool.transferred_tokens"] == 24
    assert attributes(spans["decode"])["twinpool.worker"] == "decode-0 rank 0"


def test_a_trace_that_the_caller_does_not_sample_is_not_sent(monkeypatch):
    assert trace(monkeypatch, f"00-{TRACE}-{PARENT}-00") == {}


def test_a_bad_traceparent_starts_a_new_trace_and_a_failure_is_marked(monkeypatch):
    def fail(monitor):
        monitor.close(monitor.open(), RequestError("it broke", status=500))

    root = trace(monkeypatch, "nonsense", fail)["router"]
    assert not root.parent_span_id
    assert root.status.code == root.status.STATUS_CODE_ERROR


def test_tracing_is_off_without_an_endpoint_and_says_what_it_lacks_with_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "orchestrator.observability.tracing", None)
    with startup.monitoring(monitor := Monitor(), log_requests=False):
        assert not monitor.observers
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:1")
    with pytest.raises(StartupError, match=r"\[otel\]"), startup.monitoring(monitor, False):
        pass
