"""Gives a monitor the log lines and traces that a command's options and environment ask for."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

from orchestrator.observability.monitor import Monitor
from orchestrator.observability.record import RequestRecord
from wire_protocol.errors import StartupError

log = logging.getLogger("twinpool.requests")

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
FLUSH_SECONDS = 2.0  # A collector that is down must not hold up the exit.


@contextlib.contextmanager
def monitoring(monitor: Monitor, log_requests: bool) -> Iterator[None]:
    if log_requests:
        log.setLevel(logging.INFO)
        monitor.observers.append(_log_request)
    variable = next(filter(os.environ.get, ENDPOINT_VARIABLES), None)
    if not variable or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return
    try:
        from orchestrator.observability.tracing import Tracing

        tracing = Tracing()
    except ImportError:
        remedy = 'Run pip install ".[otel]", or set OTEL_TRACES_EXPORTER=none.'
        raise StartupError(f"{variable} is set, but OpenTelemetry is missing. {remedy}") from None
    monitor.observers.append(tracing.export)
    try:
        yield
    finally:
        flush = threading.Thread(target=tracing.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)


def _log_request(record: RequestRecord) -> None:
    assert record.ended is not None
    phases = (f"{name} {end - start:.3f} s" for name, start, end in record.phases(record.ended))
    log.info(
        "request %s %s: %d tokens in (%d cached), %d out; %s; prefill on %s, decode on %s",
        record.id,
        record.outcome,
        record.prompt_tokens,
        record.cached_tokens,
        record.output_tokens,
        ", ".join(phases),
        record.prefill_worker,
        record.decode_worker,
    )
