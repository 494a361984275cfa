"""All of a shard's experts in two grouped products. No shape depends on the routing.

A pair is one row's choice of one expert. Pairs are sorted by expert, and a program takes a block of
one expert's pairs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS, DEPTH = 64, 64


class StackedExperts(NamedTuple):
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]


def mix_experts(x: Tensor, experts: StackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
    count, hidden, inner = experts.down.shape
    rows, choices = chosen.shape
    pairs = rows * choices
    ranked, order = chosen.flatten().sort()
    # Pairs for other shards' experts fall before the first bound or after the last.
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, device=x.device))
    gated, outputs = x.new_empty(pairs, inner), x.new_zeros(pairs, hidden)
    block = 16 if pairs <= 16 * count else 64
    for source, matrices, target in ((x, experts.gate_up, gated), (gated, experts.down, outputs)):
        blocks = pairs // block + min(count, pairs)
        _grouped_product[(triton.cdiv(target.shape[1], COLUMNS), blocks)](
            source,
            matrices,
            target,
            order,
            bounds,
            weights,
            INPUTS=source.shape[1],
            OUTPUTS=target.shape[1],
            CHOICES=choices,
            EXPERTS=count,
            EXPERTS_BLOCK=triton.next_power_of_2(count),
            GATED=target is gated,
            PAIRS=block,
            COLUMNS=COLUMNS,
            DEPTH=DEPTH,
        )
    return outputs.view(rows, choices, hidden).sum(1)


@triton.jit
def _grouped_product(
    source,
    matrices,
    target,
    order,
    bounds,
    weights,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    every, block = tl.arange(0, EXPERTS_BLOCK), tl.program_id(1)
    starts = tl.load(bounds + every, every < EXPERTS, 0)
    blocks = tl.cdiv(tl.load(bounds + every + 1, every < EXPERTS, 0) - starts, PAIRS)
    earlier = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(earlier.to(tl.int64), 0)
    if expert < EXPERTS:
        first = tl.load(bounds + expert) + (block - tl.sum(tl.where(earlier, blocks, 0), 0)) * PAIRS
        ranks = first + tl.arange(0, PAIRS)
        real = ranks < tl.load(bounds + expert + 1)
        pair = tl.load(order + ranks, real, 0)
        row = pair // CHOICES if GATED else pair
        columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        matrix = matrices + (expert * (2 * OUTPUTS if GATED else OUTPUTS) + columns) * INPUTS

        product = tl.zeros([PAIRS, COLUMNS], tl.float32)
        up = tl.zeros([PAIRS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)
            wanted = real[:, None] & (inputs < INPUTS)[None, :]
            values = tl.load(source + row[:, None] * INPUTS + inputs[None, :], wanted, 0.0)
            places, inside = (
                matrix + inputs[:, None],
                (inputs < INPUTS)[:, None] & (columns < OUTPUTS),
            )
            product = tl.dot(values, tl.load(places, inside, 0.0), product)
            if GATED:
                up = tl.dot(values, tl.load(places + OUTPUTS * INPUTS, inside, 0.0), up)
        if GATED:
            product *= tl.sigmoid(product) * up
        else:
            product *= tl.load(weights + pair, real, 0.0)[:, None]
        written = real[:, None] & (columns < OUTPUTS)
        tl.store(target + pair[:, None] * OUTPUTS + columns, product, written)
