"""The work that the router has given one rank, and when a further prompt would be done."""

import math
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from operator import attrgetter

from orchestrator.router.policy import thresholds
from wire_protocol.costs import Costs

_DUE, _SECONDS = attrgetter("due"), attrgetter("seconds")


def chunk_share(costs: Costs) -> float:
    """The fraction of a full prefill step that computes tokens. The rest reads the weights."""
    chunk = costs.token * costs.chunk_tokens
    return chunk / (chunk + costs.step)


@dataclass(slots=True, eq=False)
class QueuedPrompt:
    due: tuple[int, float]  # A priority and a time order the queue.
    seconds: float = 0.0  # This much work is left.
    deadline: float = math.inf  # It is infinite if the prompt is late already.
    min_chunk_seconds: float = 0.0  # It takes this much of a step, however full that is.


@dataclass(slots=True)
class Forecast:
    ttft_seconds: float
    delay_seconds: float  # This is summed over the prompts that the new one would pass.
    makes_late: bool  # A queued prompt would miss a deadline that it now meets.


@dataclass(slots=True)
class Load:
    prompts: list[QueuedPrompt] = field(default_factory=list)  # The first is due first.
    streams: int = 0  # This includes those whose prompts are still in prefill.
    context: int = 0  # The streams have this many tokens in all.
    coming_streams: int = 0  # These are still in prefill on other ranks.
    coming_context: int = 0
    incoming: int = 0  # This many tokens, summed over cache groups, hold no pages on the rank yet.
    held_pages: int = 0

    @property
    def backlog_seconds(self) -> float:
        return sum(map(_SECONDS, self.prompts), 0.0)

    @property
    def min_chunk_seconds(self) -> float:
        return max([prompt.min_chunk_seconds for prompt in self.prompts], default=0.0)

    def add_prompt(self, prompt: QueuedPrompt) -> None:
        insort(self.prompts, prompt, key=_DUE)

    def decoding(self, costs: Costs) -> float:
        """The seconds that the rank's streams are expected to add to a step."""
        coming = costs.streams(self.coming_streams, self.coming_context)
        return (
            costs.streams(self.streams, self.context)
            - (1 - thresholds.COMING_STREAM_SHARE) * coming
        )

    def decode_step(self, costs: Costs) -> float:
        """The seconds of a step that only decodes."""
        return costs.step + self.decoding(costs)

    def prompt_share(self, costs: Costs, step_budget: float, added_step: float = 0.0) -> float:
        """The fraction of this rank's step time that is left for prefill.

        share = 1 - decode step / step budget, between MIN_PREFILL_SHARE and `chunk_share`
        """
        if not (self.streams or added_step):
            return chunk_share(costs)
        spare = 1 - (self.decode_step(costs) + added_step) / step_budget
        return min(chunk_share(costs), max(thresholds.MIN_PREFILL_SHARE, spare))

    def forecast(
        self,
        costs: Costs,
        step_budget: float,
        prompt: QueuedPrompt,
        now: float,
        added_step: float = 0.0,
    ) -> Forecast:
        """Predicts the effect of queueing `prompt`, and of making each step `added_step` longer.

        TTFT = half the current step + (the work due sooner + its own) / `prompt_share`
        """
        old_share = self.prompt_share(costs, step_budget)
        share = self.prompt_share(costs, step_budget, added_step) if added_step else old_share
        if self.streams:
            step = step_budget if self.prompts else self.decode_step(costs)
        else:
            step = costs.token * costs.chunk_tokens if self.prompts else 0.0
        # Prompts ahead of it can become late only if steps grow.
        skipped = 0 if added_step else bisect_right(self.prompts, prompt.due, key=_DUE)
        ahead = work = sum(map(_SECONDS, self.prompts[:skipped]), 0.0)
        passed, makes_late = 0, False
        for queued in self.prompts[skipped:]:
            work += queued.seconds
            if queued.due > prompt.due:
                passed += 1
                finish = (work + prompt.seconds) / share
            else:
                ahead, finish = work, work / share
            if queued.due[0] <= prompt.due[0]:  # A prompt of lower priority has to give way.
                makes_late |= work / old_share <= queued.deadline - now < finish
        own = prompt.seconds / share
        return Forecast(step / 2 + ahead / share + own, passed * own, makes_late)
