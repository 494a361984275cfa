"""Reads a monitor's metrics, and gives it a scripted server to watch."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families

from orchestrator.observability.monitor import Monitor
from orchestrator.observability.record import HandoffRecord, Outcome
from tests.support.scripted_pools import http_endpoint, scripted_service


def samples(scrape):
    """As {(name, *label values in the order of their names): value}."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(scrape.decode())
        for sample in family.samples
    }


def rank_entry(worker, role, state="ready"):
    pages = {"total": 100, "free": 50, "cached": 20, "held": 30}
    entry = {"id": worker, "dp_rank": 0, "role": role, "state": state, "host": "127.0.0.1"}
    return entry | {"running": 3, "waiting": 1, "step_seconds": 0.01, "pages": pages}


def finish_request(monitor, name="first", ttft_target=None, gap_target=None):
    """Queued for 0.125 s, prefilled for 0.25, transferred for 0.125, then decoded until now."""
    record = monitor.open(name)
    start = record.arrived = float(int(record.arrived) - 2)  # whole, so that sums are exact
    record.ttft_target, record.gap_target = ttft_target, gap_target
    record.prompt_tokens, record.cached_tokens = 40, 16
    record.dispatched, record.decode_began = start + 0.125, start + 0.5
    record.place("prefill-0 rank 0", "decode-0 rank 0")
    record.token_times[0] += [start + 0.375, start + 0.625, start + 0.875]
    record.handoffs.append(HandoffRecord("shm", 24, 0.125))
    monitor.close(record, Outcome.COMPLETED)
    return record


@contextlib.contextmanager
def observed_endpoint(folder, ranks, **keys):
    """Scripted pools with these `/workers` entries, and one finished request on record."""
    service, monitor = scripted_service(folder), Monitor()
    service.pools.workers = lambda: ranks
    finish_request(monitor)
    with http_endpoint(service, monitor=monitor, **keys) as endpoint:
        endpoint.url = f"http://127.0.0.1:{endpoint.port}"
        endpoint.monitor = monitor
        yield endpoint
