"""A mixture of experts, which are spread over every process of a group."""

from torch import Tensor

from engine_core.config.quantization import UNQUANTIZED
from engine_core.layers.linear import load_projection
from engine_core.layers.scope import Scope
from engine_core.ops.interface import Expert, ForwardBatch


class MixtureOfExperts:
    def __init__(self, router: Scope, experts: list[Expert], router_bias: bool = False) -> None:
        self._count, self._ops = len(experts), router.ops
        self._process_groups = router.process_groups
        hidden = router.config.hidden_size
        weights = load_projection(router, self._count, hidden, router_bias, UNQUANTIZED)
        self._router = self._ops.matrix(weights, exact=True)
        own = self._process_groups.shard.of_group(self._count)
        self._experts = self._ops.experts(experts[own.start : own.stop], own)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> None:
        self._ops.call(self._forward, x, batch)

    def _forward(self, x: Tensor, batch: ForwardBatch) -> None:
        process_groups, residual = self._process_groups, batch.residual
        if len(batch.dp_rows) <= 1:
            # Only the leader keeps the residual, so that the sum counts it once.
            self._mix(x, residual, add=process_groups.shard.leads)
            process_groups.tp_all_reduce(residual)
            return
        first = sum(batch.dp_rows[: process_groups.shard.dp_rank])
        ours = slice(first, first + len(x))
        # Rows are gathered by a sum, which needs no padding to the busiest rank.
        everyone = x.new_zeros(sum(batch.dp_rows), x.shape[1])
        everyone[ours] = x
        process_groups.dp_all_reduce(everyone)
        self._mix(everyone, everyone, add=False)
        process_groups.dp_all_reduce(everyone)
        if len(x):
            process_groups.tp_all_reduce(everyone[ours])
            residual += everyone[ours]

    def _mix(self, x: Tensor, out: Tensor, add: bool) -> None:
        scores = x.new_empty(len(x), self._count)
        self._ops.linear(x, self._router, scores)
        self._ops.mix(x, scores, self._experts, out, add)


def load_experts(scope: Scope, gate: str, up: str, down: str) -> list[Expert]:
    """Reads numbered experts, each of which has three matrices with these names."""
    config = scope.config
    assert config.experts
    hidden, inner = config.hidden_size, config.experts.inner_size
    return [
        Expert(
            load_projection(scope / f"{index}.{gate}", inner, hidden),
            load_projection(scope / f"{index}.{up}", inner, hidden),
            load_projection(scope / f"{index}.{down}", hidden, inner),
        )
        for index in range(config.experts.count)
    ]
