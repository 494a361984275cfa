"""The kernels of a layer of experts: routing, two grouped products, and their weighted sum.

A pair is one row's choice of one expert. Pairs are sorted by expert and their inputs gathered, so
that each expert multiplies consecutive rows, with the kernel of an ordinary linear layer. No job
depends on the routing, so a recording can hold them all.
"""

import math
from typing import NamedTuple

from engine_core.config.decoder import LEAST_TOTAL
from engine_core.ops.cpu.jit import INTS, Floats, Ints, inline, job_reader, task
from engine_core.ops.cpu.jobs import FIELDS, ITEMS, JOB_WORDS, TASK
from engine_core.ops.cpu.linear import LinearJob
from engine_core.ops.cpu.simd import LANES, load, multiply_add, scratch, splat, store
from engine_core.ops.cpu.team import call_task
from engine_core.ops.cpu.tile import TILE_ROWS

ELSEWHERE = -1  # This is the place of a pair whose expert is on another shard.
LOWEST = -1e30
FLOAT_BYTES = 4

# Where a linear job's words for its rows are. Each expert's job has only these filled in.
X, X_SCALES, OUT, ROWS = (
    FIELDS + LinearJob._fields.index(name) for name in ("x", "x_scales", "out", "rows")
)


class RoutingJob(NamedTuple):
    scores: Floats
    choice_bias: Floats
    has_choice_bias: bool
    scales: Floats
    has_scales: bool
    sigmoid: bool
    normalized: bool
    scale: float
    experts: int
    choices: int
    keys: Floats  # This is working memory, as large as `scores`.
    chosen: Ints  # This and the next have a value for each pair.
    weights: Floats


class SortingJob(NamedTuple):
    chosen: Ints
    pairs: int
    first_own: int
    own: int
    places: Ints  # Each pair gets its row in the sorted order.
    ends: Ints  # Each own expert's rows end here.
    used: Ints  # This gets the number of own experts that have rows, and then their indices.


class PairsJob(NamedTuple):
    """Moves values between rows and their sorted pairs. An item is one row."""

    rows: Floats
    pairs: Floats
    places: Ints
    weights: Floats
    choices: int
    columns: int
    add: bool


class GroupedJob(NamedTuple):
    """Its addresses are plain numbers, which it passes on to the experts' jobs."""

    jobs: Ints  # Each own expert has a linear job for one row, so its items are its groups.
    takes_integers: Ints  # Each has whether it reads `rounded` and `scales`, or else `x`.
    ends: Ints
    used: Ints
    items: int
    x: int
    inputs: int
    rounded: int
    rounded_words: int  # This and the next are for one row.
    scales: int
    blocks: int
    out: int
    outputs: int


_read_routing_job = job_reader(RoutingJob)
_read_sorting_job = job_reader(SortingJob)
_read_pairs_job = job_reader(PairsJob)
_read_grouped_job = job_reader(GroupedJob)
_words_of_job = scratch(JOB_WORDS, INTS)


@inline
def _sigmoid(x: float) -> float:
    return 1.0 / (1.0 + math.exp(-x))


@inline
def _take_best(keys: Floats, count: int) -> int:
    best = 0
    for expert in range(1, count):
        if keys[expert] > keys[best]:
            best = expert
    keys[best] = -math.inf
    return best


@task
def routing_task(address: Ints, row: int) -> None:
    job = _read_routing_job(address)
    scores, keys = job.scores + row * job.experts, job.keys + row * job.experts
    chosen, weights = job.chosen + row * job.choices, job.weights + row * job.choices
    for expert in range(job.experts):
        key = _sigmoid(scores[expert]) if job.sigmoid else scores[expert]
        key += job.choice_bias[expert] if job.has_choice_bias else 0.0
        keys[expert] = key if key > LOWEST else LOWEST  # A row of NaN must still choose.
    total = 0.0
    for choice in range(job.choices):
        chosen[choice] = _take_best(keys, job.experts)
        score, peak = scores[chosen[choice]], scores[chosen[0]]
        weights[choice] = _sigmoid(score) if job.sigmoid else math.exp(score - peak)
        total += weights[choice]
    if not job.normalized:
        total = 1.0 if job.sigmoid else 0.0
        for expert in range(0 if job.sigmoid else job.experts):
            total += math.exp(scores[expert] - scores[chosen[0]])
    for choice in range(job.choices):
        scale = job.scale * (job.scales[chosen[choice]] if job.has_scales else 1.0)
        weights[choice] *= scale / (total + LEAST_TOTAL)


@task
def sorting_task(address: Ints, _: int) -> None:
    job = _read_sorting_job(address)
    for expert in range(job.own):
        job.ends[expert] = 0
    for pair in range(job.pairs):
        if 0 <= job.chosen[pair] - job.first_own < job.own:
            job.ends[job.chosen[pair] - job.first_own] += 1
    start = used = 0
    for expert in range(job.own):
        count, job.ends[expert] = job.ends[expert], start
        if count:
            start, used = start + count, used + 1
            job.used[used] = expert
    job.used[0] = used
    for pair in range(job.pairs):
        expert, job.places[pair] = job.chosen[pair] - job.first_own, ELSEWHERE
        if 0 <= expert < job.own:
            job.places[pair] = job.ends[expert]
            job.ends[expert] += 1


@task
def gathering_task(address: Ints, row: int) -> None:
    job = _read_pairs_job(address)
    source = job.rows + row * job.columns
    for pair in range(row * job.choices, (row + 1) * job.choices):
        if job.places[pair] != ELSEWHERE:
            target = job.pairs + job.places[pair] * job.columns
            for i in range(job.columns):
                target[i] = source[i]


@task
def grouped_task(address: Ints, item: int) -> None:
    """The items share out the groups of the experts in use, so some may have none."""
    job = _read_grouped_job(address)
    groups = job.jobs[ITEMS]
    unit = item * job.used[0] * groups // job.items
    if unit == (item + 1) * job.used[0] * groups // job.items:
        return
    expert, group = job.used[1 + unit // groups], unit % groups
    first = job.ends[expert - 1] if expert else 0
    words = _words_of_job()
    for i in range(JOB_WORDS):
        words[i] = job.jobs[expert * JOB_WORDS + i]
    offset = first * FLOAT_BYTES
    words[X] = job.x + offset * job.inputs
    if job.takes_integers[expert]:
        words[X] = job.rounded + offset * job.rounded_words
        words[X_SCALES] = job.scales + offset * job.blocks
    words[OUT], words[ROWS] = job.out + offset * job.outputs, job.ends[expert] - first
    tiles = (words[ROWS] + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        call_task(words[TASK], words + FIELDS, group * tiles + tile)


@task
def weighted_sum_task(address: Ints, row: int) -> None:
    job = _read_pairs_job(address)
    out, whole = job.rows + row * job.columns, job.columns - job.columns % LANES
    for i in range(0 if job.add else job.columns):
        out[i] = 0.0
    for pair in range(row * job.choices, (row + 1) * job.choices):
        if job.places[pair] != ELSEWHERE:
            term, weight = job.pairs + job.places[pair] * job.columns, job.weights[pair]
            for i in range(0, whole, LANES):
                store(out + i, multiply_add(load(term + i), splat(weight), load(out + i)))
            for i in range(whole, job.columns):
                out[i] += term[i] * weight
