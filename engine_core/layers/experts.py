"""A layer of experts, which are spread over every process of a group."""

from collections.abc import Sequence

from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.loading.weights import Checkpoint
from engine_core.ops.interface import Expert, Ops, Projection


class ExpertLayer:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        layer: str,
        ops: Ops,
        process_groups: ProcessGroups,
    ) -> None:
        assert config.experts
        self._count = config.experts.count
        self._ops = ops
        self._process_groups = process_groups
        read = _read_stacked if config.family == "gpt_oss" else _read_apart
        router, experts = read(config, checkpoint, layer)
        self._router = ops.matrix(router, exact=True)
        own = process_groups.shard.of_group(self._count)
        self._experts = ops.experts(experts[own.start : own.stop], own)

    def add_to(self, x: Tensor, normed: Tensor, rows: Sequence[int]) -> None:
        """Adds the layer's output to `x`. `rows` is how many each rank has, perhaps none."""
        process_groups = self._process_groups
        if len(rows) <= 1:
            # Only the leader keeps what `x` held, so that the sum counts it once.
            self._mix(normed, x, add=process_groups.shard.leads)
            process_groups.tp_all_reduce(x)
            return
        first = sum(rows[: process_groups.shard.dp_rank])
        ours = slice(first, first + len(x))
        # Rows are gathered by a sum, which needs no padding to the busiest rank.
        everyone = x.new_zeros(sum(rows), x.shape[1])
        everyone[ours] = normed
        process_groups.dp_all_reduce(everyone)
        self._mix(everyone, everyone, add=False)
        process_groups.dp_all_reduce(everyone)
        if len(x):
            process_groups.tp_all_reduce(everyone[ours])
            x += everyone[ours]

    def _mix(self, normed: Tensor, out: Tensor, add: bool) -> None:
        scores = normed.new_empty(len(normed), self._count)
        self._ops.linear(normed, self._router, scores)
        self._ops.mix(normed, scores, self._experts, out, add)


def _read_apart(
    config: ModelConfig, checkpoint: Checkpoint, layer: str
) -> tuple[Projection, list[Expert]]:
    """Reads the router, and experts that have three tensors each."""
    assert config.experts
    hidden, inner, count = config.hidden_size, config.experts.inner_size, config.experts.count
    block, names = f"{layer}.mlp", ("gate_proj", "up_proj", "down_proj")
    if config.family == "mixtral":
        block, names = f"{layer}.block_sparse_moe", ("w1", "w3", "w2")
    router, experts = checkpoint.projection(f"{block}.gate", count, hidden), []
    for index in range(count):
        gate, up, down = (f"{block}.experts.{index}.{name}" for name in names)
        expert = Expert(
            checkpoint.projection(gate, inner, hidden),
            checkpoint.projection(up, inner, hidden),
            checkpoint.projection(down, hidden, inner),
        )
        experts.append(expert)
    return router, experts


def _read_stacked(
    config: ModelConfig, checkpoint: Checkpoint, layer: str
) -> tuple[Projection, list[Expert]]:
    """Reads gpt-oss's router and stacked experts, whose gate and `up` have alternate outputs."""
    assert config.experts
    hidden, inner, count = config.hidden_size, config.experts.inner_size, config.experts.count
    packed = config.experts.mxfp4

    def read(name: str, outputs: int, inputs: int, parts: int) -> list[list[Projection]]:
        name = f"{layer}.mlp.experts.{name}"
        biases = checkpoint.take(f"{name}_bias", count, outputs)
        if packed:
            weights, scales = checkpoint.mxfp4(name, count, outputs, inputs)
        else:
            weights, scales = checkpoint.take(name, count, inputs, outputs).mT, None
        return [
            [
                Projection(
                    weights[own], biases[own], scales=None if scales is None else scales[own]
                )
                for own in ((index, slice(part, None, parts)) for part in range(parts))
            ]
            for index in range(count)
        ]

    gate_ups = read("gate_up_proj", 2 * inner, hidden, parts=2)
    downs = read("down_proj", hidden, inner, parts=1)
    router = checkpoint.projection(f"{layer}.mlp.router", count, hidden, bias=True)
    return router, [Expert(*gate_up, *down) for gate_up, down in zip(gate_ups, downs, strict=True)]
