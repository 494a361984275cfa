"""A layer of experts, which are spread over every process of a group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_core.mesh import Mesh
from engine_core.model_config import ExpertConfig, ModelConfig
from engine_core.ops.interface import Expert, Ops
from engine_core.weights import Checkpoint


class ExpertLayer:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, layer: str, ops: Ops, mesh: Mesh
    ) -> None:
        assert config.experts
        self._config: ExpertConfig = config.experts
        self._ops = ops
        self._mesh = mesh
        hidden, inner, count = config.hidden_size, self._config.inner_size, self._config.count
        block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
        if config.family == "mixtral":
            block, names = "block_sparse_moe", ("w1", "w3", "w2")
        router = checkpoint.projection(f"{layer}.{block}.gate", count, hidden)
        self._router = ops.matrix(router, exact=True)
        self._own = mesh.shard.of_group(count)
        own = []
        for index in range(count):
            gate, up, down = (f"{layer}.{block}.experts.{index}.{name}" for name in names)
            expert = Expert(
                checkpoint.projection(gate, inner, hidden),
                checkpoint.projection(up, inner, hidden),
                checkpoint.projection(down, hidden, inner),
            )
            if index in self._own:
                own.append(expert)
        self._experts = ops.experts(own)

    def __call__(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """`rows` is how many each rank has, and `x` may have none."""
        mesh, config = self._mesh, self._config
        first = sum(rows[: mesh.shard.dp_rank])
        ours = slice(first, first + len(x))
        everyone = x
        if len(rows) > 1:  # gathered by a sum, which needs no padding to the busiest rank
            everyone = x.new_zeros(sum(rows), x.shape[1])
            everyone[ours] = x
            mesh.sum_over_ranks(everyone)

        scores = x.new_empty(len(everyone), config.count)
        self._ops.linear(everyone, self._router, scores)
        weights, chosen = scores.softmax(1, dtype=torch.float32).topk(config.chosen)
        if config.normalized:
            weights /= weights.sum(1, keepdim=True)
        mixed = self._ops.mix(everyone, self._experts, chosen - self._own.start, weights)

        mesh.sum_over_ranks(mixed)
        mixed = mixed[ours]
        if len(mixed):
            mesh.sum_over_shards(mixed)
        return mixed
