"""Prints the simulated goodput of auto and its baselines as a Markdown table.

    python -m benchmarks.planning [--workers N]... [--gap-target S] TRACE...

The workers are H100s that serve Llama-3.1-8B. The trace `shifting` is made up here, and its mix
shifts. With no trace, this times a replay and a placement instead.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from engine_core.config.model import ModelConfig
from orchestrator.router.fleet import Fleet
from orchestrator.router.policy.load import QueuedPrompt
from orchestrator.router.policy.load_stats import Size
from orchestrator.router.policy.placement import Demand, Placement
from orchestrator.router.policy.placer import Placer
from orchestrator.router.policy.targets import Targets
from orchestrator.router.policy.thresholds import SUSTAINED_SECONDS
from orchestrator.router.profile import Profile
from orchestrator.tools.bench.workload import at_rate
from orchestrator.tools.planner.plan import fitting
from orchestrator.tools.planner.replay import Arrangement, Replay
from orchestrator.tools.planner.roofline import estimate
from orchestrator.tools.planner.search import (
    ATTAINMENT,
    PRECISION,
    Study,
    Task,
    goodput,
    least_requests,
)
from orchestrator.tools.workloads import Item, read_trace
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


class LeastLoad(Placer):
    """The usual router. Its ranks are Twinpool's own, with their prefix caches and queue order."""

    def place(self, demand: Demand, now: float, colocate: bool = False) -> Placement:
        prefill = min(
            self.fleet.pool(Role.PREFILL, None), key=lambda rank: rank.load.backlog_seconds
        )
        decode = min(self.fleet.pool(Role.DECODE, None), key=lambda rank: rank.load.context)
        due = demand.request.priority, demand.deadline
        return Placement(
            prefill, decode, QueuedPrompt(due, prefill.beat.costs.prompt(0, demand.tokens))
        )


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


def best_split(study: Study, workers: int, guess: float) -> tuple[Arrangement, float]:
    """Climbs from the estimate's choice for as long as a neighbour does better."""
    splits = {n: Arrangement("always", n, workers - n) for n in range(1, workers)}
    first = best = max(splits, key=lambda n: study.estimate(splits[n]))
    rate = goodput(study.curve(Task(splits[best], guess)))
    for step in (max(1, workers // 16), -max(1, workers // 16)):
        while neighbour := splits.get(best + step):
            higher = rate * PRECISION
            if study.attainment(neighbour, higher) < ATTAINMENT:
                break
            best, rate = best + step, goodput(study.curve(Task(neighbour, higher * PRECISION)))
            rate = max(rate, higher)
        if best != first:
            break
    return splits[best], rate


def row(name: str, trace: list[Item], workers: int, profile: Profile, targets: Targets) -> str:
    study, half = Study(trace, profile, targets, least_requests(trace, workers)), workers // 2
    auto, colocated, halves = (Arrangement(m, half, half) for m in ("auto", "never", "always"))
    together = goodput(study.curve(Task(colocated, study.estimate(colocated))))
    ours = goodput(study.curve(Task(auto, together)))
    split, fixed = best_split(study, workers, 0.8 * together)
    plain = goodput(study.curve(Task(halves, 0.4 * together), LeastLoadReplay))
    others = [
        f"{rate:,.1f} ({ours / rate:.2f}x)" if rate else "0" for rate in (together, fixed, plain)
    ]
    return f"| {' | '.join([name, str(workers), f'{ours:,.1f}', *others, split.name])} |"


def time_replay(profile: Profile) -> None:
    items = at_rate(shifting_trace(10_000), 800)
    started = time.process_time()
    Replay(profile, Arrangement("auto", 32, 32), Targets(), page_tokens=64).play(items)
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

    def report(state: str) -> None:
        started = time.process_time()
        for _ in range(rounds):
            placer.place(demand, 0)
        micros = (time.process_time() - started) / rounds * 1e6
        print(f"A placement among {ranks:,} ranks, {state}: {micros:.0f} µs")

    report("idle")
    for number, rank in enumerate(fleet):
        rank.load.streams, rank.load.context = number % 100, number % 100 * 1000
        rank.load.prompts = [QueuedPrompt((0, 2), 0.1, 2) for _ in range(4)]
    report("in a burst")
    placer.load_stats.take(0)
    placer.load_stats.count_arrival(Size(seconds=SUSTAINED_SECONDS * ranks), 0, now=0)
    placer.load_stats.take(0)
    assert placer.load_stats.is_sustained
    report("under sustained load")
    for rank in fleet:
        rank.step_budget = Targets(gap=0.022).step_budget(beat.costs)
    placer.load_stats.take(0)
    report("the same with a 22 ms gap target")
    fleet.peer_lists()
    started = time.process_time()
    fleet.peer_lists()
    placer.load_stats.take(0)
    print(f"Their peer lists and load stats: {(time.process_time() - started) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--workers", type=int, action="append")
    parser.add_argument("--gap-target", type=float)
    args, profile = parser.parse_args(), h100()
    if not args.traces:
        time_replay(profile)
        gc.collect()  # or the replay's garbage is billed to a placement
        time_placement(profile)
        return
    print("| Trace | Workers | Auto | Colocated | Best split | Half and half, least load | Split |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for path in args.traces:
        trace = shifting_trace() if str(path) == "shifting" else fitting(read_trace(path), CONTEXT)
        for workers in args.workers or (8, 64):
            print(row(path.stem, trace, workers, profile, Targets(gap=args.gap_target)), flush=True)


if __name__ == "__main__":
    main()
