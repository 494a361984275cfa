"""Finds the goodput of an arrangement: the highest rate at which enough requests are in time."""

import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from engine_core.batch import PAGE_TOKENS
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.tools.planner.replay import Arrangement, Replay
from orchestrator.tools.workloads import Item

ATTAINMENT = 0.9
PRECISION = 1.04  # Rates are powers of this step, so that all arrangements are tried at the same.
ROUGH_STEPS = 4  # A split that is far from the best is measured only this closely.
SHARE_PER_STEP = 0.012  # Attainment usually falls by this much with each step.
MAX_FIRST_STRIDE_STEPS, MAX_STRIDE_STEPS = 5, 20
WIDEST_SEARCH = 100  # The search gives up at this many times above or below the estimate.
# Queues and unfinished answers can hide an overload for a while. So a replay lasts
# this many TTFT targets, and this many mean answers at the gap target.
LEAST_SPAN, LEAST_ANSWERS = 20, 4
MOST_REPLAYED = 28_000  # No replay is lengthened beyond this many requests.
PAGES_PER_PROMPT, LARGEST_PAGE = 16, 512  # Larger pages than the server's make a replay quicker.
COARSE_SPLITS = 8
STRETCHES = 4
REQUESTS_PER_WORKER, MOST_EXCERPTED = 400, 8000  # These size the excerpt of a long trace.
LONG_PROMPT = 8192  # This many tokens take as long to replay as one more request.

Curve = dict[float, float]  # It maps a rate to the share of requests that met both targets.


class Task(NamedTuple):
    arrangement: Arrangement
    guess: float
    rival: float = 0.0  # Far below this known goodput, a rough answer will do.


def goodput(curve: Curve) -> float:
    return max((rate for rate, share in curve.items() if share >= ATTAINMENT), default=0.0)


def next_rate(curve: Curve, guess: float, steps: int = 1) -> float | None:
    """Strides away from the guess until the goodput is bracketed, then bisects to `steps`."""
    if not curve:
        return PRECISION ** _step(guess)
    low = goodput(curve)
    high = min((rate for rate in curve if rate > low), default=0.0)
    if low and high:
        is_close = _step(high) - _step(low) <= steps
        return None if is_close else PRECISION ** ((_step(low) + _step(high)) // 2)
    distance = round(abs(curve[low or high] - ATTAINMENT) / SHARE_PER_STEP)
    doubling = min(2 ** (len(curve) - 1), MAX_STRIDE_STEPS)
    stride = max(steps, min(distance, MAX_FIRST_STRIDE_STEPS), doubling)
    rate = PRECISION ** (_step(low) + stride if low else _step(high) - stride)
    return rate if 1 / WIDEST_SEARCH < rate / guess < WIDEST_SEARCH else None


def _mean_rate(items: list[Item]) -> float:
    return (len(items) - 1) / (items[-1].arrival - items[0].arrival)


def _step(rate: float) -> int:
    return round(math.log(rate, PRECISION))


def least_requests(trace: list[Item], workers: int) -> int:
    """Returns an excerpt's length, which is less if prompts are long and so slow to replay."""
    weight = fmean(1 + item.input_tokens / LONG_PROMPT for item in trace)
    return round(min(MOST_EXCERPTED, REQUESTS_PER_WORKER * workers) / weight)


def excerpt(items: list[Item], requests: float) -> list[Item]:
    """Joins evenly spaced stretches of a long trace, so that a change in its mix still shows."""
    length = max(2, round(requests / STRETCHES))
    if STRETCHES * length >= len(items):
        return items
    pause = (items[-1].arrival - items[0].arrival) / (len(items) - 1)
    taken: list[Item] = []
    for stretch in range(STRETCHES):
        first = stretch * (len(items) - length) // (STRETCHES - 1)
        shift = (taken[-1].arrival + pause if taken else 0) - items[first].arrival
        chosen = items[first : first + length]
        taken += [item._replace(arrival=item.arrival + shift) for item in chosen]
    return taken


@dataclass(frozen=True)
class Study:
    """A workload, the hardware and the targets. Each request must fit a worker's pool."""

    trace: list[Item]
    profile: Profile
    targets: Targets
    least_requests: int

    @cached_property
    def items(self) -> list[Item]:
        """The requests that every replay has at least."""
        return excerpt(self.trace, self.least_requests)

    @property
    def recorded_rate(self) -> float:
        return _mean_rate(self.trace)

    @cached_property
    def page_tokens(self) -> int:
        mean = sum(item.input_tokens for item in self.items) // len(self.items)
        size = min(LARGEST_PAGE, 1 << max(0, (mean // PAGES_PER_PROMPT).bit_length() - 1))
        longest = max(item.input_tokens + item.output_tokens for item in self.trace)
        fits = longest + size <= self.profile.kv_cache_tokens
        return max(PAGE_TOKENS, size) if fits else PAGE_TOKENS

    def too_slow_alone(self) -> int:
        """Counts the requests that an idle worker would answer late, even with a whole host."""
        costs = self.profile.costs
        speedup = costs.speedup(self.profile.ranks_per_host if self.profile.cores else 1)
        return sum(
            costs.lone_prompt(cached, item.input_tokens) / speedup
            > self.targets.first_token(costs, item.input_tokens)
            for item, cached in self._with_reuse()
        )

    def curve(self, task: Task, replay: type[Replay] = Replay) -> Curve:
        curve: Curve = {}
        if self.too_slow_alone() > (1 - ATTAINMENT) * len(self.items):
            return curve
        is_outdone = False
        while rate := next_rate(curve, task.guess, ROUGH_STEPS if is_outdone else 1):
            curve[rate] = self.attainment(task.arrangement, rate, replay)
            is_outdone = (goodput(curve) or rate) * PRECISION**ROUGH_STEPS < task.rival
        # The replays that failed by far were stopped too early for their shares to mean much.
        last = min((rate for rate in curve if rate > goodput(curve)), default=math.inf)
        return {rate: curve[rate] for rate in sorted(curve) if rate <= last}

    def attainment(
        self, arrangement: Arrangement, rate: float, replay: type[Replay] = Replay
    ) -> float:
        """Returns the share of requests that meet both targets, on a server that starts idle.

        A replay stops once it cannot pass, and the share is then of the requests sent so far.
        """
        items = self.paced(rate)
        gc.collect()
        gc.disable()  # A replay makes many objects and few cycles.
        try:
            world = replay(self.profile, arrangement, self.targets, self.page_tokens)
            return world.play(items, most_missed=round((1 - ATTAINMENT) * len(items), 6))
        finally:
            gc.enable()

    def paced(self, rate: float) -> list[Item]:
        """Returns enough of the trace for a replay, rescaled to `rate`.

        It repeats only as a whole, which keeps its mix, and with prefixes of its own each time.
        """
        costs, answer = self.profile.costs, fmean(item.output_tokens for item in self.items)
        span = max(
            LEAST_SPAN * self.targets.first_token(costs, 1),
            LEAST_ANSWERS * answer * self.targets.token_gap(costs),
        )
        count = min(MOST_REPLAYED, rate * span)
        items = excerpt(self.trace, max(self.least_requests, count))
        start, stretch = items[0].arrival, _mean_rate(items) / rate
        return [
            item._replace(
                arrival=(item.arrival - start) * stretch + repeat * len(items) / rate,
                blocks=tuple(hash((repeat, block)) for block in item.blocks),
            )
            for repeat in range(max(1, round(count / len(items))))
            for item in items
        ]

    def estimate(self, arrangement: Arrangement) -> float:
        """Returns the rate that would keep the workers 85% busy, where a search starts."""
        costs, prefill_s, decode_s = self.profile.costs, 0.0, 0.0
        for item, cached in self._with_reuse():
            prefill_s += costs.lone_prompt(cached, item.input_tokens)
            decode_s += item.output_tokens * costs.streams(1, item.input_tokens)
        decode_s /= max(0.1, 1 - costs.step / self.targets.step_budget(costs))
        _, prefill, decode = arrangement
        if arrangement.disaggregate == "always":
            return 0.85 * len(self.items) * min(prefill / prefill_s, decode / decode_s)
        return 0.85 * len(self.items) * (prefill + decode) / (prefill_s + decode_s)

    def _with_reuse(self) -> Iterator[tuple[Item, int]]:
        """Yields each request, and the tokens of it that an unbounded cache would hold."""
        seen: set[int] = set()
        for item in self.items:
            shared = len(list(itertools.takewhile(seen.__contains__, item.blocks)))
            seen.update(item.blocks)
            yield item, min(item.input_tokens - 1, round(shared * item.block_tokens))


def sweep(
    workers: int,
    estimate: Callable[[Arrangement], float],
    measure: Callable[[list[Task]], Iterable[Curve]],
) -> dict[Arrangement, Curve]:
    """Measures auto, colocated, evenly spaced splits, and then the splits near the best.

    Each search starts from its estimate, corrected by the results so far.
    """
    half, stride = workers // 2, max(1, workers // COARSE_SPLITS)
    auto, colocated = (Arrangement(mode, half, workers - half) for mode in ("auto", "never"))
    splits = {n: Arrangement("always", n, workers - n) for n in range(1, workers)}
    curves: dict[Arrangement, Curve] = {}

    def best_split() -> Arrangement:
        return max(curves.keys() & splits.values(), key=lambda s: (goodput(curves[s]), s))

    def task(arrangement: Arrangement) -> Task:
        if not curves:
            return Task(arrangement, estimate(arrangement))
        known = colocated if arrangement == auto else best_split()
        rate = goodput(curves[known])
        guess = estimate(arrangement) * (rate / estimate(known) if rate else 1)
        is_baseline = arrangement.prefill == half
        return Task(arrangement, guess, 0.0 if is_baseline else rate)

    def run(arrangements: Iterable[Arrangement | None]) -> None:
        wanted = [each for each in arrangements if each and each not in curves]
        curves.update(zip(wanted, list(measure([*map(task, wanted)])), strict=True))

    spaced = [splits[n] for n in range(half % stride or stride, workers, stride)]
    run([colocated, max(spaced, key=estimate)])
    run([auto, *spaced])
    while stride > 1:
        stride, best = (stride + 1) // 2, best_split().prefill
        run([splits.get(best - stride), splits.get(best + stride)])
    return {each: curves[each] for each in (auto, colocated, *splits.values()) if each in curves}
