"""OpenTelemetry spans. They are made from a record once it has ended, so all are on one clock."""

import os
import time
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator.observability.record import Outcome, RequestRecord
from wire_protocol.errors import StartupError


class Tracing:
    """The SDK reads the endpoint, headers, sampler and the rest from the `OTEL_*` variables."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "twinpool"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("twinpool")

    def export(self, record: RequestRecord) -> None:
        assert record.ended is not None
        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        carrier = {"traceparent": record.traceparent} if record.traceparent else {}
        attributes = _attributes(record)
        root = self._tracer.start_span(
            "router",
            TraceContextTextMapPropagator().extract(carrier),
            SpanKind.SERVER,
            attributes["router"],
            start_time=nanoseconds(record.arrived),
        )
        if record.outcome in (Outcome.FAILED, Outcome.REFUSED):
            root.set_status(StatusCode.ERROR, record.outcome.value)
        within = set_span_in_context(root)
        for name, start, end in record.phases(record.ended):
            span = self._tracer.start_span(
                name, within, attributes=attributes.get(name), start_time=nanoseconds(start)
            )
            span.end(nanoseconds(end))
        root.end(nanoseconds(record.ended))

    def shutdown(self) -> None:
        """Blocks until the remaining spans are sent."""
        self._provider.shutdown()


def _exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol and protocol != "http/protobuf":
        raise StartupError(f"The OTLP protocol must be http/protobuf or grpc, not {protocol!r}.")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _attributes(record: RequestRecord) -> dict[str, dict[str, Any]]:
    """Returns the attributes of each span, by its name."""
    spans: dict[str, dict[str, Any]] = {
        "router": {
            "twinpool.request_id": record.id,
            "twinpool.outcome": str(record.outcome),
            "twinpool.recoveries": record.recoveries,
            "twinpool.preemptions": record.preemptions,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
        },
        "prefill": {
            "twinpool.worker": record.prefill_worker or "",
            "twinpool.cached_tokens": record.cached_tokens,
        },
        "decode": {"twinpool.worker": record.decode_worker or ""},
    }
    if record.handoffs:
        spans["transfer"] = {
            "twinpool.transport": record.handoffs[0].transport or "none",
            "twinpool.transferred_tokens": record.handoffs[0].tokens,
        }
    return spans
