"""A layer of experts in four launches: routing, two grouped products, and their weighted sum.

A pair is one row's choice of one expert. Routing appends each pair to its expert's list, and a
program multiplies one block of one list. No shape depends on the routing, so graphs can hold it.
"""

from bisect import bisect_left
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.config.decoder import LEAST_TOTAL, ExpertConfig
from engine_core.ops.cuda.linear import (
    CudaMatrix,
    ProductTiling,
    product_arguments,
    tile_outputs,
    tile_product,
)
from engine_core.ops.cuda.tuning import Tuning, await_previous
from engine_core.ops.interface import Routing

# A tiling is chosen by the mean number of pairs for each expert, rounded up to one of these.
LOADS = (0.25, 8, 24, 96, 512)
SUMMED_COLUMNS = 512
LEAST = tl.constexpr(LEAST_TOTAL)


class StackedExperts(NamedTuple):
    gate_up: CudaMatrix
    down: CudaMatrix
    own: range  # These are their indices among all the layer's experts.
    routing: Routing = Routing()


def tiling_name(form: str, gated: bool, load: float) -> str:
    level = LOADS[min(bisect_left(LOADS, load), len(LOADS) - 1)]
    return f"experts, {form}, {'gate and up' if gated else 'down'}, load {level}"


class ExpertMixer:
    def __init__(self, config: ExpertConfig, tuning: Tuning, device: torch.device) -> None:
        self._config = config
        self._tuning = tuning
        # These are the lists' lengths. A layer's last kernel clears them, to save a launch.
        self._counts = torch.zeros(config.count, dtype=torch.int32, device=device)
        self._counts_are_clear = True

    def __call__(
        self, x: Tensor, scores: Tensor, experts: StackedExperts, out: Tensor, add: bool
    ) -> None:
        config, launch, counts = self._config, self._tuning.launch, self._counts
        (rows, hidden), own = x.shape, len(experts.own)
        pairs = rows * config.chosen
        lists = counts.new_empty(own, rows)
        weights = x.new_empty(pairs, dtype=torch.float32)
        gated, outputs = x.new_empty(pairs, config.inner_size), x.new_empty(pairs, hidden)
        choices = {"CHOICES": config.chosen, "CHOICES_BLOCK": triton.next_power_of_2(config.chosen)}
        block = triton.next_power_of_2(config.count)
        if not self._counts_are_clear:  # The last call raised halfway.
            counts.zero_()
        self._counts_are_clear = False
        _route[(rows,)](
            scores,
            *experts.routing,
            counts,
            lists,
            weights,
            experts.own.start,
            OWN=own,
            EXPERTS=config.count,
            EXPERTS_BLOCK=block,
            SIGMOID=config.sigmoid,
            NORMALIZED=config.normalized,
            SCALE=config.scale,
            num_warps=1,
            **choices,
            **launch,
        )
        load = pairs / config.count
        default = ProductTiling(16 if load <= 16 else 64, 64, 64, 4, 3)
        for source, matrix, target in ((x, experts.gate_up, gated), (gated, experts.down, outputs)):
            name = tiling_name(matrix.format, matrix.gated, load)
            tiling = ProductTiling(*self._tuning.tilings.get(name, default))
            tiles, arguments = product_arguments(source, matrix, target, tiling)
            _grouped_product[(tiles, pairs // tiling.rows + min(own, pairs))](
                source,
                target,
                counts,
                lists,
                rows,
                CHOICES=config.chosen,
                OWN=own,
                EXPERTS_BLOCK=block,
                **arguments,
                **launch,
            )
        _weighted_sum[(rows, triton.cdiv(hidden, SUMMED_COLUMNS))](
            outputs,
            weights,
            out,
            counts,
            hidden,
            SUMMED_COLUMNS,
            own,
            block,
            add,
            **choices,
            **launch,
        )
        self._counts_are_clear = True


@triton.jit(do_not_specialize=["first_own"])
def _route(
    scores,
    choice_bias,
    scales,
    counts,
    lists,
    weights,
    first_own,
    OWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
):
    """A pair whose expert is on another shard joins no list, and gets a weight of 0."""
    row, every, choice = tl.program_id(0), tl.arange(0, EXPERTS_BLOCK), tl.arange(0, CHOICES_BLOCK)
    await_previous()
    left = tl.load(scores + row * EXPERTS + every, every < EXPERTS, 0.0).to(tl.float32)
    # A row that is not finite must still name distinct experts.
    left = tl.where(every < EXPERTS, tl.where(tl.abs(left) < 1e30, left, 0.0), -float("inf"))
    if SIGMOID:
        sigmoids = tl.sigmoid(left)
        left = sigmoids + tl.load(choice_bias + every, every < EXPERTS, -float("inf"))
    peak = tl.max(left, 0)
    total = tl.sum(tl.exp(left - peak), 0)
    chosen = tl.full([CHOICES_BLOCK], -1, tl.int32)
    logits = tl.full([CHOICES_BLOCK], -float("inf"), tl.float32)
    for turn in tl.static_range(CHOICES):
        best, expert = tl.max(left, 0, return_indices=True)
        chosen = tl.where(choice == turn, expert, chosen)
        logits = tl.where(choice == turn, best, logits)
        left = tl.where(every == expert, -float("inf"), left)
    if SIGMOID:
        shares = tl.sum(tl.where(chosen[:, None] == every[None, :], sigmoids[None, :], 0.0), 1)
        if NORMALIZED:
            shares /= tl.sum(shares, 0) + LEAST
    else:
        shares = tl.exp(logits - peak)
        shares /= tl.sum(shares, 0) if NORMALIZED else total
    shares *= SCALE
    if scales is not None:
        shares *= tl.load(scales + chosen, chosen >= 0, 0.0)

    chosen -= first_own
    is_own, pair = (chosen >= 0) & (chosen < OWN), row * CHOICES + choice
    place = tl.atomic_add(counts + chosen, 1, is_own, sem="relaxed")
    tl.store(lists + chosen * tl.num_programs(0) + place, pair, is_own)
    tl.store(weights + pair, tl.where(is_own, shares, 0.0), choice < CHOICES)


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    source,
    target,
    counts,
    lists,
    rows,
    values,
    scales,
    bias,
    zeros,
    factors,
    SHAPE: tl.constexpr,
    TILING: tl.constexpr,
    GATED: tl.constexpr,
    CHOICES: tl.constexpr,
    OWN: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    ROWS: tl.constexpr = TILING[0]
    if GATED:  # The second product can read the lists while the first still runs.
        await_previous()
    every, block = tl.arange(0, EXPERTS_BLOCK), tl.program_id(1)
    lengths = tl.load(counts + every, every < OWN, 0)
    blocks = tl.cdiv(lengths, ROWS)
    earlier = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= OWN:
        if not GATED:
            await_previous()
        return
    outputs = tile_outputs(values, expert, SHAPE, TILING, GATED)
    places = (block - tl.sum(tl.where(earlier, blocks, 0), 0)) * ROWS + tl.arange(0, ROWS)
    real = places < tl.load(counts + expert)
    pair = tl.load(lists + expert * rows + places, real, 0)
    if not GATED:
        await_previous()
    row, matrix = pair // CHOICES if GATED else pair, (values, scales, bias, zeros, factors)
    tile_product(
        source, row, target, pair, real, matrix, outputs, SHAPE, TILING, GATED, ACTIVATION, False
    )


@triton.jit
def _weighted_sum(
    outputs,
    weights,
    out,
    counts,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    OWN: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
):
    row, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES_BLOCK)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, pair = columns < HIDDEN, row * CHOICES + choice
    shares = tl.load(weights + pair, choice < CHOICES, 0.0)
    await_previous()
    products = tl.load(outputs + pair * HIDDEN + columns[None, :], (shares != 0) & inside, 0.0)
    mixed = tl.sum(products.to(tl.float32) * shares, 0)
    if ADD:
        mixed += tl.load(out + row * HIDDEN + columns, inside).to(tl.float32)
    tl.store(out + row * HIDDEN + columns, mixed, inside)
    if row + tl.program_id(1) == 0:
        every = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts + every, 0, every < OWN)
