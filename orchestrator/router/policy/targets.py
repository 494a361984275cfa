"""The latency targets that scheduling aims at."""

from dataclasses import dataclass

from orchestrator.router.policy import thresholds
from wire_protocol.costs import Costs
from wire_protocol.errors import RequestError


@dataclass(frozen=True, slots=True)
class Targets:
    """The operator's targets, in seconds. One that is None follows from the measured speed."""

    ttft: float | None = None
    gap: float | None = None
    timeout: float | None = None  # This limits a whole request, and None is no limit.

    def timeout_error(self) -> RequestError:
        message = f"this request passed the server's limit of {self.timeout:g} s"
        return RequestError(message, status=504)

    def first_token(self, costs: Costs, tokens: int) -> float:
        idle = costs.lone_prompt(0, max(tokens, thresholds.SHORT_PROMPT_TOKENS))
        return self.ttft or max(thresholds.MIN_TTFT_SECONDS, thresholds.TTFT_SLOWDOWN_FACTOR * idle)

    def token_gap(self, costs: Costs) -> float:
        idle = costs.step + costs.streams(1, 0)
        return self.gap or max(thresholds.MIN_GAP_SECONDS, thresholds.GAP_SLOWDOWN_FACTOR * idle)

    def step_budget(self, costs: Costs) -> float:
        return thresholds.STEP_BUDGET_SHARE * self.token_gap(costs)
