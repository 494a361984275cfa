"""The body of `GET /overview`, which the page and `twinpool status` show."""

import time
from typing import Any

from orchestrator import tenants
from orchestrator.observability.monitor import Monitor
from orchestrator.observability.record import RequestRecord

LISTED_OPEN = 256


def overview(monitor: Monitor, workers: list[dict[str, Any]]) -> dict[str, Any]:
    """Times are seconds on a clock of the router's own, which reads `now`."""
    monitor.update()
    now = time.monotonic()
    oversees = tenants.current().oversees
    visible = [record for record in monitor.recent if oversees(record.tenant)]
    return {
        "now": now,
        "stopping": monitor.is_stopping,
        "workers": workers,
        "open": len(monitor.open_records),
        "waiting": monitor.waiting,
        "history": list(monitor.history.slots),
        "requests": [_describe(record, now) for record in _listed(visible)],
    }


def _listed(records: list[RequestRecord]) -> list[RequestRecord]:
    """Open records come first. The oldest are kept, so none leaves the list before it ends."""
    running = [record for record in records if not record.outcome][:LISTED_OPEN]
    return [*reversed(running), *(record for record in reversed(records) if record.outcome)]


def _describe(record: RequestRecord, now: float) -> dict[str, Any]:
    return {
        "id": record.id,
        "outcome": record.outcome,
        "refusal": record.refusal,
        "phases": [phase._asdict() for phase in record.phases(now)],
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "ttft": record.ttft,
        "ttft_target": record.ttft_target,
        "mean_gap": record.mean_gap,
        "gap_target": record.gap_target,
        "prefill_worker": record.prefill_worker,
        "decode_worker": record.decode_worker,
        "placements": record.placements,
        "handoff": record.handoffs[0]._asdict() if record.handoffs else None,
        "recoveries": record.recoveries,
        "preemptions": record.preemptions,
    }
