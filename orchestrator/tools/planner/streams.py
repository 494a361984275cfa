"""Simulated clients, and the shortcut that spares a replay most of their tokens.

Nothing is decided about a stream between the ends of its pages. So it coasts there: its rank
leaves it out of batches, while its cost is still added to every step and its gaps still count.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from engine_core.batch import Sequence
from engine_core.kv_cache.page_pool import PagePool
from orchestrator.router.job import Job
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token

OUTPUT_TOKEN = 0
GAP_PERCENTILE = 0.95


@dataclass(slots=True, eq=False)
class SimulatedClient:
    """Judges one request as its tokens come."""

    clock: Callable[[], float]
    on_verdict: Callable[["SimulatedClient"], None]
    sent: float
    ttft_target: float
    gap_target: float
    output_tokens: int
    job: Job = field(init=False)
    ttft: float | None = None
    last_token: float = 0.0
    slow_gaps: int = 0
    met: bool | None = None

    def on_prompt(self, report: PromptReport) -> None:
        pass

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        now = self.clock()
        if self.ttft is None:
            self.ttft = now - self.sent
        else:
            self.slow_gaps += now - self.last_token > self.gap_target
        self.last_token = now
        gaps = self.output_tokens - 1
        if self.ttft > self.ttft_target or gaps - self.slow_gaps < math.ceil(GAP_PERCENTILE * gaps):
            self.judge(met=False)
        elif finish:
            self.judge(met=True)

    def on_error(self, error: RequestError) -> None:
        self.judge(met=False)

    def judge(self, met: bool) -> None:
        """The first verdict stands."""
        if self.met is None:
            self.met = met
            self.on_verdict(self)


@dataclass(slots=True)
class _Coast:
    sequence: Sequence
    client: SimulatedClient
    steps: int
    slow_steps_before: int


class Coasting:
    """The coasting streams of one rank."""

    def __init__(self, pages: PagePool) -> None:
        self.streams = self.context = 0
        self._pages = pages
        self._steps = self._slow_steps = 0
        self._ending: dict[int, list[_Coast]] = defaultdict(list)

    def add(self, sequence: Sequence, client: SimulatedClient) -> None:
        """Lets a stream coast until its page is full, or only its last token is left."""
        left = client.output_tokens - sequence.generated - 1
        if (steps := min(left, -sequence.computed % self._pages.page_tokens)) > 0:
            sequence.paused = True
            self.streams += 1
            self.context += len(sequence.tokens)
            coast = _Coast(sequence, client, steps, self._slow_steps)
            self._ending[self._steps + steps].append(coast)

    def count_step(self, is_slow: bool, heard: float) -> bool:
        """Returns whether any stream needs its rank again. Clients get its tokens at `heard`."""
        self._steps += 1
        self._slow_steps += is_slow
        self.context += self.streams
        ending = self._ending.pop(self._steps, ())
        for coast in ending:
            self._catch_up(coast, heard)
        return bool(ending)

    def _catch_up(self, coast: _Coast, heard: float) -> None:
        sequence, client = coast.sequence, coast.client
        self.streams -= 1
        self.context -= len(sequence.tokens) + coast.steps
        choice = client.job.choices[0]
        if not sequence.pages or not choice.attempt:
            return  # It was pre-empted, and has gone on elsewhere.
        tokens = [OUTPUT_TOKEN] * coast.steps
        sequence.tokens += tokens
        self._pages.advance(sequence, sequence.computed + coast.steps)
        sequence.paused = False
        choice.tokens += tokens
        choice.attempt.decode.load.context += coast.steps
        client.slow_gaps += self._slow_steps - coast.slow_steps_before
        client.last_token = heard
