"""A mixture of experts, which are spread over every process of a group."""

from torch import Tensor

from engine_core.config.quantization import UNQUANTIZED
from engine_core.layers.linear import LINEAR_METHODS, load_projection
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope
from engine_core.ops.interface import Expert, ForwardBatch, Routing
from engine_core.quantization.base import Projection


class MixtureOfExperts:
    """`choice_bias` has a value for each expert, as has `scales`, which multiplies its weight."""

    def __init__(
        self,
        router: Scope,
        experts: list[Expert],
        *,
        router_bias: bool = False,
        choice_bias: Tensor | None = None,
        scales: Tensor | None = None,
        shared: GatedMlp | None = None,
    ) -> None:
        self._ops, self._process_groups = router.ops, router.process_groups
        ops, count, hidden = router.ops, len(experts), router.config.hidden_size
        self._router = ops.router(load_projection(router, count, hidden, router_bias, UNQUANTIZED))
        routing = Routing(*(x if x is None else ops.floats(x) for x in (choice_bias, scales)))
        own = self._process_groups.shard.of_group(count)
        self._experts = ops.experts(experts[own.start : own.stop], own, routing)
        self._shared = shared

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        shard, out = self._process_groups.shard, batch.output(into)
        # Only the leader keeps the residual, so that the sum over the shards counts it once.
        add = shard.leads and not into
        if self._shared and len(x):
            self._shared.partial(x, batch, into)
            add = True
        if len(batch.dp_rows) > 1:
            self._ops.call(self._mix_for_every_rank, x, batch, out, add)
        else:
            self._mix(x, out, add)
        if shard.tp_size > 1 and len(x):
            self._ops.call(self._process_groups.tp_all_reduce, out)

    def _mix_for_every_rank(self, x: Tensor, batch: ForwardBatch, out: Tensor, add: bool) -> None:
        process_groups = self._process_groups
        first = sum(batch.dp_rows[: process_groups.shard.dp_rank])
        ours = slice(first, first + len(x))
        # Rows are gathered by a sum, which needs no padding to the busiest rank.
        everyone = x.new_zeros(sum(batch.dp_rows), x.shape[1])
        everyone[ours] = x
        process_groups.dp_all_reduce(everyone)
        self._mix(everyone, everyone, add=False)
        process_groups.dp_all_reduce(everyone)
        if len(x):
            (out.add_ if add else out.copy_)(everyone[ours])

    def _mix(self, x: Tensor, out: Tensor, add: bool) -> None:
        self._ops.mix(x, self._ops.scores(x, self._router), self._experts, out, add)


def load_stacked_experts(scope: Scope, gate_up: str, down: str) -> list[Expert]:
    """Reads two tensors of [experts, outputs, inputs], of which the first has the gate, then `up`.

    Quantizers store such experts one by one instead, under `experts`.
    """
    config = scope.config
    assert config.experts
    if (scope / gate_up).name not in scope.checkpoint:
        return load_experts(scope / "experts", "gate_proj", "up_proj", "down_proj")
    hidden, inner, count = config.hidden_size, config.experts.inner_size, config.experts.count
    gates, ups = scope.take(gate_up, count, 2 * inner, hidden).chunk(2, 1)
    downs, method = scope.take(down, count, hidden, inner), LINEAR_METHODS[config.linear_format]
    return [
        Expert(*(Projection(weight, method=method) for weight in weights))
        for weights in zip(gates, ups, downs, strict=True)
    ]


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
