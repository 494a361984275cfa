"""The Prometheus metrics. No label holds anything that a client chose."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import product
from typing import Any

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from orchestrator.observability.record import Outcome

WORKER_STATES = ("starting", "ready", "draining", "drained", "dead")
RANK_LABELS = ("worker", "dp_rank", "role")
PAGE_STATES = ("held", "cached", "free")

_STEPS = (1, 1.5, 2, 3, 5, 7.5)


def _buckets(least: float, most: float) -> list[float]:
    bounds = (round(step * 10.0**power, 6) for power in range(-4, 4) for step in _STEPS)
    return [bound for bound in bounds if least <= bound <= most]


class BulkHistogram:
    """A histogram for token gaps, which are too many to pay for `Histogram.observe` on each."""

    def __init__(self, name: str, described: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._described = described
        self._at_most = dict.fromkeys([*bounds, float("inf")], 0)
        self._sum = 0.0

    def observe_sorted(self, values: Sequence[float]) -> None:
        for bound in self._at_most:
            self._at_most[bound] += bisect_right(values, bound)
        self._sum += sum(values)

    def collect(self) -> Iterator[Metric]:
        buckets = [(floatToGoString(bound), count) for bound, count in self._at_most.items()]  # type: ignore[no-untyped-call]
        yield HistogramMetricFamily(self._name, self._described, buckets, self._sum)


@dataclass
class FrontState:
    number: int
    pid: int | None = None  # It is None between one process and the next.
    open_requests: Sized = ()
    restarts: int = 0


class FrontMetrics:
    """The metrics of the front processes that `--routers` starts."""

    def __init__(self) -> None:
        self.states: list[FrontState] = []

    def collect(self) -> Iterator[Metric]:
        name, labels = "twinpool_front_{}".format, ["front"]
        restarts = CounterMetricFamily(name("restarts"), "Processes replaced.", labels=labels)
        cpu = CounterMetricFamily(name("cpu_seconds"), "CPU time of its process.", labels=labels)
        memory = GaugeMetricFamily(name("memory_bytes"), "Resident memory.", labels=labels)
        requests = GaugeMetricFamily(name("open_requests"), "Requests in progress.", labels=labels)
        for state in self.states:
            front = [str(state.number)]
            restarts.add_metric(front, state.restarts)
            requests.add_metric(front, len(state.open_requests))
            if state.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process = psutil.Process(state.pid)
                    cpu.add_metric(front, sum(process.cpu_times()[:2]))
                    memory.add_metric(front, process.memory_info().rss)
        yield from (restarts, cpu, memory, requests)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, histogram = self._counter, self._histogram

        self.responses = counter("http_responses", "HTTP responses.", "route", "status")
        self.requests = counter("requests", "Requests that have ended or been refused.", "outcome")
        self.targets = counter("target_results", "Requests by latency target.", "target", "result")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were prefilled.")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in a cache.")
        self.output_tokens = counter("output_tokens", "Tokens generated.")
        self.handoff_tokens = counter("handoff_tokens", "Tokens of KV handed off.", "transport")
        self.handoff_bytes = counter("handoff_bytes", "Bytes of KV handed off.", "transport")
        self.recoveries = counter("recoveries", "Requests continued after an attempt failed.")
        self.preemptions = counter("preemptions", "Sequences that gave up their KV for others.")

        self.ttft = histogram("ttft", "From arrival to the first token.", 0.005, 100)
        self.queued = histogram("queue", "From arrival until a worker was given it.", 0.001, 100)
        self.handoff = histogram("handoff", "From prefill's end until decode could step.", 2e-4, 10)
        self.duration = histogram("request", "From arrival to a completed end.", 0.05, 1000)
        self.gaps = BulkHistogram(
            "twinpool_token_gap_seconds", "Between two tokens of a stream.", _buckets(0.001, 10)
        )
        self.registry.register(self.gaps)
        self.fronts = FrontMetrics()
        self.registry.register(self.fronts)

        self.open = self._gauge("open_requests", "Requests accepted and not yet ended.")
        self.waiting = self._gauge("router_waiting_requests", "Open, and given to no worker yet.")

        # A series that appears with its first event hides that event from `rate`.
        for outcome in Outcome:
            self.requests.labels(outcome)
        for labels in product(("ttft", "gap"), ("met", "missed")):
            self.targets.labels(*labels)

    def _counter(self, name: str, described: str, *labels: str) -> Counter:
        return Counter(f"twinpool_{name}", described, labels, registry=self.registry)

    def _gauge(self, name: str, described: str) -> Gauge:
        return Gauge(f"twinpool_{name}", described, registry=self.registry)

    def _histogram(self, name: str, described: str, least: float, most: float) -> Histogram:
        name, buckets = f"twinpool_{name}_seconds", _buckets(least, most)
        return Histogram(name, described, buckets=buckets, registry=self.registry)


class RankMetrics:
    """The entries of `/workers` as gauges. What an engine does not report is left out."""

    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._entries = entries

    def collect(self) -> Iterator[Metric]:
        state = _rank_gauge("state", "1 for the state that a rank is in.", "state")
        pages = _rank_gauge("kv_pages", "Pages of a rank's KV pool.", "state")
        drafts = CounterMetricFamily(
            "twinpool_rank_draft_tokens", "Draft tokens.", labels=[*RANK_LABELS, "state"]
        )
        plain = {
            "running": _rank_gauge("running", "Sequences that a rank is working on."),
            "waiting": _rank_gauge("waiting", "Sequences in a rank's queues."),
            "step_seconds": _rank_gauge("step_seconds", "The age of a rank's step in progress."),
        }
        for entry in self._entries:
            rank = [entry["id"], str(entry["dp_rank"]), entry["role"]]
            for name in WORKER_STATES:
                state.add_metric([*rank, name], entry["state"] == name)
            for name in PAGE_STATES if entry.get("pages") else ():
                pages.add_metric([*rank, name], entry["pages"][name])
            for name, count in entry.get("drafts", {}).items():
                drafts.add_metric([*rank, name], count)
            for key, gauge in plain.items():
                if entry.get(key) is not None:
                    gauge.add_metric(rank, entry[key])
        yield from (state, pages, drafts, *plain.values())


def _rank_gauge(name: str, described: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"twinpool_rank_{name}", described, labels=[*RANK_LABELS, *labels])
