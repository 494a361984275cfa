"""Prints the simulated goodput of auto and its baselines as a Markdown table.

    python -m benchmarks.planning TRACE...

The workers are H100s that serve Llama-3.1-8B, with the default targets. A made-up trace whose mix
shifts is added to those given. With no trace, it times a replay and a placement instead.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine_core.model_config import ModelConfig
from orchestrator.planning.plan import REQUESTS_PER_WORKER, fitting
from orchestrator.planning.replay import Arrangement, Replay
from orchestrator.planning.roofline import estimate
from orchestrator.planning.search import (
    ATTAINMENT,
    LEAST_SPAN,
    PRECISION,
    Curve,
    Study,
    excerpt,
    goodput,
    next_rate,
)
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.load import Prompt
from orchestrator.routing.placement import Demand, Placement, Placer
from orchestrator.routing.profile import Profile
from orchestrator.routing.targets import Targets
from orchestrator.traces import Item, read_trace
from wire_protocol.ranks import Link, Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

CONTEXT = 131072
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": CONTEXT,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass(frozen=True)
class Size:
    workers: int
    requests: int
    least_span: float
    precision: float


# The larger is cut down, so that the table takes minutes rather than hours.
SIZES = Size(8, 8 * REQUESTS_PER_WORKER, LEAST_SPAN, PRECISION), Size(64, 8000, 10, 1.08)


class LeastLoad(Placer):
    """The usual router. Its ranks are Twinpool's own, with their prefix caches and queue order."""

    def place(self, demand: Demand, now: float, colocate: bool = False) -> Placement:
        prefill = min(self.fleet.pool(Role.PREFILL, None), key=lambda rank: rank.load.backlog)
        decode = min(self.fleet.pool(Role.DECODE, None), key=lambda rank: rank.load.context)
        due = demand.request.priority, demand.deadline
        return Placement(prefill, decode, Prompt(due, prefill.beat.costs.prompt(0, demand.tokens)))


class LeastLoadReplay(Replay):
    def play(self, items: list[Item], most_missed: float = float("inf")) -> float:
        self.lifecycle.placer = LeastLoad(self.lifecycle.fleet, "always", random.Random(0))
        return super().play(items, most_missed)


def h100() -> Profile:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B))
        return estimate(ModelConfig.load(Path(folder)), "h100")


def shifting_trace(requests: int = 20_000) -> list[Item]:
    """Poisson arrivals of short questions with long answers, and then of the reverse."""
    rng, clock, items = random.Random(0), 0.0, []
    for number in range(requests):
        clock += rng.expovariate(10)
        prompt, output = (400, 500) if number < requests / 2 else (2000, 50)
        items.append(Item(clock, *(rng.randint(n // 2, 3 * n // 2) for n in (prompt, output))))
    return items


@dataclass
class Row:
    study: Study
    size: Size

    def goodput(self, choice: Arrangement, guess: float, replay: type[Replay] = Replay) -> float:
        curve: Curve = {}
        while rate := next_rate(curve, guess, self.size.precision):
            curve[rate] = self.study.attainment(choice, rate, replay)
        return goodput(curve)

    def split(self, prefill: int) -> Arrangement:
        return Arrangement("always", prefill, self.size.workers - prefill)

    def best_split(self, prefill: int, guess: float) -> tuple[int, float]:
        """Climbs from a first guess for as long as a neighbour does better."""
        best, rate = prefill, self.goodput(self.split(prefill), guess)
        stride = max(1, self.size.workers // 16)
        for step in (stride, -stride):
            while 0 < best + step < self.size.workers and best + step != prefill:
                neighbour, higher = self.split(best + step), rate * self.size.precision
                if self.study.attainment(neighbour, higher) < ATTAINMENT:
                    break
                best, rate = best + step, self.goodput(neighbour, higher)
            if best != prefill:
                break
        return best, rate


def rows(name: str, trace: list[Item], profile: Profile) -> Iterator[str]:
    """Each size starts its searches from the results of the one before."""
    per_worker: list[float] = []
    for size in SIZES:
        study = Study(excerpt(trace, size.requests), profile, Targets(), size.least_span)
        row, workers, half = Row(study, size), size.workers, size.workers // 2
        auto, colocated = (Arrangement(mode, half, half) for mode in ("auto", "never"))
        if not per_worker:
            prefill = max(range(1, workers), key=lambda n: study.estimate(row.split(n)))
            starts = (auto, row.split(prefill), row.split(half))
            per_worker = [n / workers for n in (*map(study.estimate, starts), prefill)]
        pooled, fixed, plain, readers = (share * workers for share in per_worker)
        ours, together = row.goodput(auto, pooled), row.goodput(colocated, pooled)
        prefill, fixed = row.best_split(round(readers), fixed)
        plain = row.goodput(row.split(half), plain, LeastLoadReplay)
        per_worker = [n / workers for n in (ours, fixed, plain, prefill)]
        others = [f"{rate:,.1f} ({ours / rate:.2f}x)" for rate in (together, fixed, plain)]
        cells = [name, workers, f"{ours:,.1f}", *others, row.split(prefill).name]
        yield f"| {' | '.join(map(str, cells))} |"


def time_replay(profile: Profile) -> None:
    study = Study(shifting_trace(10_000), profile, Targets(), least_span=0)
    started = time.process_time()
    study.attainment(Arrangement("auto", 32, 32), rate=800)
    print(f"10,000 requests on 64 workers: {time.process_time() - started:.1f} s")


def time_placement(profile: Profile, ranks: int = 1000, rounds: int = 2000) -> None:
    beat = next(
        iter(Replay(profile, Arrangement("auto", 1, 1), Targets(), 16).lifecycle.fleet)
    ).beat
    links = {str(number): Link("simulated") for number in range(ranks)}
    keys, fleet = [bytes([page]) for page in range(64)], Fleet(Targets())
    for number, name in enumerate(links):
        peer, role = replace(beat.peer, incarnation=name), list(Role)[number % 2]
        fleet.hear(replace(beat, group=name, role=role, peer=peer, links=links), 0)
    for rank in list(fleet)[:10]:
        fleet.prefixes.update(rank, dict.fromkeys(keys[:32], True))
    request = TokenizedGenerateReqInput(sampling_params=SamplingParams(max_new_tokens=100))
    demand, placer = Demand(request, 1030, keys, 1, 0, 1), Placer(fleet, "auto", random.Random(0))
    for state in ("idle", "busy"):
        started = time.process_time()
        for _ in range(rounds):
            placer.place(demand, 0)
        micros = (time.process_time() - started) / rounds * 1e6
        print(f"A placement among {ranks:,} {state} ranks: {micros:.0f} µs")
        for rank in fleet:
            rank.load.streams, rank.load.context = 50, 50_000
            rank.load.prompts = [Prompt((0, 2), 0.1, 2) for _ in range(4)]
    fleet.rosters()
    started = time.process_time()
    fleet.rosters()
    print(f"Their rosters: {(time.process_time() - started) * 1e3:.1f} ms")


def main(paths: list[Path]) -> None:
    profile = h100()
    if not paths:
        time_replay(profile)
        time_placement(profile)
        return
    traces = {path.stem: fitting(read_trace(path), CONTEXT) for path in paths}
    print("| Trace | Workers | Auto | Colocated | Best split | Half and half, least load | Split |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, trace in (traces | {"shifting": shifting_trace()}).items():
        for line in rows(name, trace, profile):
            print(line, flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
