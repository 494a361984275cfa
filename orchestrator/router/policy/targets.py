"""The latency targets that scheduling aims at."""

from dataclasses import dataclass

from wire_protocol.costs import Costs
from wire_protocol.errors import RequestError

# A default target is a multiple of the idle figure, but never tighter than a reader would notice.
TTFT_SLOWDOWN, LEAST_TTFT_SECONDS = 4.5, 1.0
GAP_SLOWDOWN, LEAST_GAP_SECONDS = 4.0, 0.05
SHORT_PROMPT = 128  # tokens; shorter prompts get the same time
STEP_MARGIN = 0.9  # of the gap target, that a step is planned to take


@dataclass(frozen=True, slots=True)
class Targets:
    """In seconds. None means that it follows from the measured speed."""

    ttft: float | None = None
    gap: float | None = None
    timeout: float | None = None  # for a whole request; None is no limit

    def timeout_error(self) -> RequestError:
        message = f"this request passed the server's limit of {self.timeout:g} s"
        return RequestError(message, status=504)

    def first_token(self, costs: Costs, tokens: int) -> float:
        idle = costs.lone_prompt(0, max(tokens, SHORT_PROMPT))
        return self.ttft or max(LEAST_TTFT_SECONDS, TTFT_SLOWDOWN * idle)

    def token_gap(self, costs: Costs) -> float:
        idle = costs.step + costs.streams(1, 0)
        return self.gap or max(LEAST_GAP_SECONDS, GAP_SLOWDOWN * idle)

    def step_budget(self, costs: Costs) -> float:
        return STEP_MARGIN * self.token_gap(costs)
