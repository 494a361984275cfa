"""The work that the router has given one rank, and when more would be done."""

import math
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from operator import attrgetter

from orchestrator.router.policy import thresholds
from wire_protocol.costs import Costs

_DUE, _SECONDS = attrgetter("due"), attrgetter("seconds")


def chunk_share(costs: Costs) -> float:
    """Of its time, that a rank with no streams gives to prompts. The rest reads the weights."""
    chunk = costs.token * costs.chunk_tokens
    return chunk / (chunk + costs.step)


@dataclass(slots=True, eq=False)
class Prompt:
    due: tuple[int, float]  # its priority and a time, which order the queue
    seconds: float = 0.0  # of work left
    deadline: float = math.inf  # none if it is late already
    least_chunk: float = 0.0  # the seconds that it takes of a step, however full that is


@dataclass(slots=True)
class Forecast:
    seconds: float  # until the first token
    delay: float  # summed over the prompts that it would pass
    makes_late: bool  # whether one of those would miss a deadline that it now meets


@dataclass(slots=True)
class Load:
    prompts: list[Prompt] = field(default_factory=list)  # in the order that they are due
    streams: int = 0  # including those whose prompts are still being read
    context: int = 0  # their tokens
    coming_streams: int = 0  # those whose prompts are being read on other ranks
    coming_context: int = 0
    incoming: int = 0  # tokens of streams that do not hold pages there yet
    held_pages: int = 0

    @property
    def backlog(self) -> float:
        return sum(map(_SECONDS, self.prompts), 0.0)

    @property
    def least_chunk(self) -> float:
        return max([prompt.least_chunk for prompt in self.prompts], default=0.0)

    def add_prompt(self, prompt: Prompt) -> None:
        insort(self.prompts, prompt, key=_DUE)

    def decoding(self, costs: Costs) -> float:
        """What its streams are expected to add to a step."""
        coming = costs.streams(self.coming_streams, self.coming_context)
        return (
            costs.streams(self.streams, self.context)
            - (1 - thresholds.COMING_STREAM_SHARE) * coming
        )

    def decode_step(self, costs: Costs) -> float:
        """The time of a step that only decodes."""
        return costs.step + self.decoding(costs)

    def prompt_share(self, costs: Costs, step_budget: float, added_step: float = 0.0) -> float:
        """Of its time, that prompts get."""
        if not (self.streams or added_step):
            return chunk_share(costs)
        spare = 1 - (self.decode_step(costs) + added_step) / step_budget
        return min(chunk_share(costs), max(thresholds.MIN_PREFILL_SHARE, spare))

    def forecast(
        self, costs: Costs, step_budget: float, prompt: Prompt, now: float, added_step: float = 0.0
    ) -> Forecast:
        """If `prompt` joined the queue, and new streams made each step `added_step` longer."""
        old_share = self.prompt_share(costs, step_budget)
        share = self.prompt_share(costs, step_budget, added_step) if added_step else old_share
        if self.streams:
            step = step_budget if self.prompts else self.decode_step(costs)
        else:
            step = costs.token * costs.chunk_tokens if self.prompts else 0.0
        # Those before it can become late only if steps grow.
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
            if queued.due[0] <= prompt.due[0]:  # one of lower priority has to give way
                makes_late |= work / old_share <= queued.deadline - now < finish
        own = prompt.seconds / share
        return Forecast(step / 2 + ahead / share + own, passed * own, makes_late)
