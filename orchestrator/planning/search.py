"""Finds the goodput of an arrangement: the highest rate at which enough requests are in time."""

import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from engine_core.batch import PAGE_TOKENS
from orchestrator.planning.replay import Arrangement, Replay
from orchestrator.routing.profile import Profile
from orchestrator.routing.targets import Targets
from orchestrator.traces import Item

ATTAINMENT = 0.9
PRECISION = 1.04  # the search ends when a rate that passes and one that fails are this close
FIRST_STRIDE = 1.15
WIDEST_SEARCH = 100  # times above or below the estimate
# Queues can hide an overload for a while, so a trace repeats until it lasts this many TTFT targets.
LEAST_SPAN = 20
MOST_REPEATED = 40_000  # requests
PAGES_PER_PROMPT, LARGEST_PAGE = 16, 512  # larger pages than the server's make a replay quicker
COARSE_SPLITS = 8
STRETCHES = 4
LONG_PROMPT = 8192  # tokens, that take as long to replay as one more request

Curve = dict[float, float]  # the share of requests that met both targets, by rate


def goodput(curve: Curve) -> float:
    return max((rate for rate, share in curve.items() if share >= ATTAINMENT), default=0.0)


def next_rate(curve: Curve, guess: float, precision: float = PRECISION) -> float | None:
    """Strides away from the guess, ever further, until the goodput is bracketed. Then bisects."""
    if not curve:
        return guess
    low = goodput(curve)
    high = min((rate for rate in curve if rate > low), default=None)
    if low and high:
        return math.sqrt(low * high) if high / low > precision else None
    stride = FIRST_STRIDE ** len(curve)
    rate = high / stride if high else low * stride
    return rate if 1 / WIDEST_SEARCH < rate / guess < WIDEST_SEARCH else None


def excerpt(items: list[Item], requests: int) -> list[Item]:
    """Evenly spaced stretches of a long trace, joined, so that a change in its mix still shows."""
    weight = sum(1 + item.input_tokens / LONG_PROMPT for item in items) / len(items)
    length = max(2, round(requests / weight / STRETCHES))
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

    items: list[Item]
    profile: Profile
    targets: Targets
    least_span: float = LEAST_SPAN

    @property
    def recorded_rate(self) -> float:
        return (len(self.items) - 1) / (self.items[-1].arrival - self.items[0].arrival)

    @cached_property
    def page_tokens(self) -> int:
        mean = sum(item.input_tokens for item in self.items) // len(self.items)
        size = min(LARGEST_PAGE, 1 << max(0, (mean // PAGES_PER_PROMPT).bit_length() - 1))
        longest = max(item.input_tokens + item.output_tokens for item in self.items)
        fits = longest + size <= self.profile.kv_cache_tokens
        return max(PAGE_TOKENS, size) if fits else PAGE_TOKENS

    def too_slow_alone(self) -> int:
        """How many requests an idle worker would answer late, even with every core of its host."""
        costs = self.profile.costs
        speedup = costs.speedup(self.profile.ranks_per_host if self.profile.cores else 1)
        return sum(
            costs.lone_prompt(cached, item.input_tokens) / speedup
            > self.targets.first_token(costs, item.input_tokens)
            for item, cached in self._with_reuse()
        )

    def curve(self, arrangement: Arrangement) -> Curve:
        curve: Curve = {}
        if self.too_slow_alone() <= (1 - ATTAINMENT) * len(self.items):
            guess = self.estimate(arrangement)
            while rate := next_rate(curve, guess):
                curve[rate] = self.attainment(arrangement, rate)
        # The replays that failed by far were stopped too early for their shares to mean much.
        last = min((rate for rate in curve if rate > goodput(curve)), default=math.inf)
        return {rate: curve[rate] for rate in sorted(curve) if rate <= last}

    def attainment(
        self, arrangement: Arrangement, rate: float, replay: type[Replay] = Replay
    ) -> float:
        """Once it cannot pass, the replay stops, and this is the share of those sent so far."""
        items = self.paced(rate)
        gc.collect()
        gc.disable()  # a replay makes many objects and few cycles
        try:
            world = replay(self.profile, arrangement, self.targets, self.page_tokens)
            return world.play(items, most_missed=round((1 - ATTAINMENT) * len(items), 6))
        finally:
            gc.enable()

    def paced(self, rate: float) -> list[Item]:
        """The trace with its clock changed. Repeats of it share no prefix with the original."""
        span = self.least_span * self.targets.first_token(self.profile.costs, 1)
        count = max(len(self.items), min(MOST_REPEATED, math.ceil(rate * span)))
        start, stretch = self.items[0].arrival, self.recorded_rate / rate
        repeats = (
            item._replace(
                arrival=(item.arrival - start) * stretch + repeat * len(self.items) / rate,
                blocks=tuple(hash((repeat, block)) for block in item.blocks),
            )
            for repeat in itertools.count()
            for item in self.items
        )
        return list(itertools.islice(repeats, count))

    def estimate(self, arrangement: Arrangement) -> float:
        """The rate that would keep the workers busy, as a place to start."""
        costs, reading, writing = self.profile.costs, 0.0, 0.0
        for item, cached in self._with_reuse():
            reading += costs.lone_prompt(cached, item.input_tokens)
            writing += item.output_tokens * costs.streams(1, item.input_tokens)
        writing /= max(0.1, 1 - costs.step / self.targets.step_budget(costs))
        _, prefill, decode = arrangement
        if arrangement.disaggregate == "always":
            return 0.85 * len(self.items) * min(prefill / reading, decode / writing)
        return 0.85 * len(self.items) * (prefill + decode) / (reading + writing)

    def _with_reuse(self) -> Iterator[tuple[Item, int]]:
        """Each request, and the tokens of it that an unbounded cache would hold."""
        seen: set[int] = set()
        for item in self.items:
            shared = len(list(itertools.takewhile(seen.__contains__, item.blocks)))
            seen.update(item.blocks)
            yield item, min(item.input_tokens - 1, round(shared * item.block_tokens))


def sweep(
    workers: int, measure: Callable[[list[Arrangement]], Iterable[Curve]]
) -> dict[Arrangement, Curve]:
    """Auto, colocated and the splits: of many, evenly spaced ones and then those near the best."""
    half, stride = workers // 2, max(1, workers // COARSE_SPLITS)
    wanted = [Arrangement(mode, half, workers - half) for mode in ("auto", "never")]
    readers = list(range(half % stride or stride, workers, stride))
    curves: dict[Arrangement, Curve] = {}
    while True:
        splits = (Arrangement("always", n, workers - n) for n in readers if 0 < n < workers)
        wanted += [split for split in splits if split not in curves]
        curves.update(zip(wanted, measure(wanted), strict=True))
        if stride == 1:
            return dict(sorted(curves.items(), key=lambda entry: entry[0].disaggregate == "always"))
        fixed = (split for split in curves if split.disaggregate == "always")
        best = max(fixed, key=lambda split: goodput(curves[split])).prefill
        stride = (stride + 1) // 2
        wanted, readers = [], [best - stride, best + stride]
