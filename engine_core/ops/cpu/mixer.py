"""Lays out the jobs of a layer of experts, whose kernels are in `experts.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.config.activation import Activation
from engine_core.config.decoder import ExpertConfig
from engine_core.ops.cpu import experts as kernels
from engine_core.ops.cpu.jobs import JobTable, KernelJob
from engine_core.ops.cpu.packing import PackedMatrix, address
from engine_core.ops.cpu.products import BLOCK_INPUTS
from engine_core.ops.interface import Routing


class GroupedMatrices:
    """The same matrix of each of a shard's experts. They may be held in different kinds."""

    def __init__(self, matrices: list[PackedMatrix], activation: Activation) -> None:
        self.matrices = matrices
        self.jobs = JobTable(len(matrices))
        for index, matrix in enumerate(matrices):
            job = matrix.job(0, 0, 0, 1, False, activation)
            self.jobs.write(index, KernelJob(matrix.task, job, matrix.groups))
        self.takes_integers = torch.tensor([int(matrix.takes_integers) for matrix in matrices])
        # A row of rounded inputs has this many words, or none if no expert wants them.
        self.rounded_words = max((m.depth for m in matrices if m.takes_integers), default=0)


class PackedExperts(NamedTuple):
    gate_up: GroupedMatrices
    down: GroupedMatrices
    own: range  # These are their indices among all the layer's experts.
    routing: Routing


@dataclass(frozen=True)
class ExpertMixer:
    """Does `Ops.mix`, with the backend's memory and its ways to round inputs and to run a job."""

    config: ExpertConfig
    scratch: Callable[[str, int, int], Tensor]
    round: Callable[[Tensor, int], tuple[int, int]]
    run: Callable[[KernelJob], None]

    def __call__(
        self, x: Tensor, scores: Tensor, experts: PackedExperts, out: Tensor, add: bool
    ) -> None:
        config, (rows, hidden), own = self.config, x.shape, experts.own
        pairs = rows * config.chosen
        chosen, places = (self._integers(name, pairs) for name in ("chosen", "places"))
        ends, used = (self._integers(name, 1 + config.count) for name in ("ends", "used"))
        weights = self.scratch("weights", pairs, 1).data_ptr()
        # The experts' outputs take the place of their inputs.
        gathered = self.scratch("gathered", pairs, hidden)
        gated = self.scratch("gated pairs", pairs, config.inner_size)

        def move(task: object, values: Tensor) -> None:
            addresses = values.data_ptr(), gathered.data_ptr(), places, weights
            self.run(
                KernelJob(task, kernels.PairsJob(*addresses, config.chosen, hidden, add), rows)
            )

        self._route(scores, experts.routing, chosen, weights)
        sorting = kernels.SortingJob(chosen, pairs, own.start, len(own), places, ends, used)
        self.run(KernelJob(kernels.sorting_task, sorting, 1))
        move(kernels.gathering_task, x)
        self._multiply(gathered, experts.gate_up, gated, ends, used)
        self._multiply(gated, experts.down, gathered, ends, used)
        move(kernels.weighted_sum_task, out)

    def _route(self, scores: Tensor, routing: Routing, chosen: int, weights: int) -> None:
        config = self.config
        job = kernels.RoutingJob(
            scores.data_ptr(),
            address(routing.choice_bias),
            routing.choice_bias is not None,
            address(routing.scales),
            routing.scales is not None,
            config.sigmoid,
            config.normalized,
            config.scale,
            config.count,
            config.chosen,
            self.scratch("keys", *scores.shape).data_ptr(),
            chosen,
            weights,
        )
        self.run(KernelJob(kernels.routing_task, job, len(scores)))

    def _multiply(
        self, x: Tensor, each: GroupedMatrices, out: Tensor, ends: int, used: int
    ) -> None:
        pairs, inputs = x.shape
        rounded, scales = self.round(x, each.rounded_words) if each.rounded_words else (0, 0)
        items = min(pairs, len(each.matrices)) * each.matrices[0].groups
        job = kernels.GroupedJob(
            each.jobs.address,
            each.takes_integers.data_ptr(),
            ends,
            used,
            items,
            x.data_ptr(),
            inputs,
            rounded,
            each.rounded_words,
            scales,
            -(-inputs // BLOCK_INPUTS),
            out.data_ptr(),
            out.shape[1],
        )
        self.run(KernelJob(kernels.grouped_task, job, items))

    def _integers(self, name: str, count: int) -> int:
        """Returns the address of memory for that many 64-bit integers."""
        return self.scratch(name, count, 2).data_ptr()
