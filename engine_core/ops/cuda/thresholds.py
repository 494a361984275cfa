"""Top-k, top-p and min-p in one kernel, which bisects for the lowest logit that survives them.

Each pass moves a bound to a logit that the row really has, so the answer is exact. Logits that
came from bf16 take about a dozen passes.
"""

import triton
import triton.language as tl
from torch import Tensor

MOST_BLOCK = 16384


def find_lowest_survivors(logits: Tensor, rows: Tensor, settings: Tensor, bounds: Tensor) -> None:
    """Writes `bounds[rows, 0]`. `settings` has the columns that `sampling.filters` gives it."""
    block = min(triton.next_power_of_2(logits.shape[1]), MOST_BLOCK)
    _lowest_survivor[(len(rows),)](
        logits, rows, settings, bounds, logits.shape[1], block, num_warps=max(block // 512, 1)
    )


@triton.jit
def _lowest_survivor(logits, rows, settings, bounds, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, own = tl.load(rows + tl.program_id(0)), settings + 6 * tl.program_id(0)
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 3)
    log_min_p, min_keep = tl.load(own + 4), tl.minimum(tl.load(own + 5), top_k)
    values = logits + row * VOCAB
    _, _, _, peak = _measure(values, float("inf"), 0.0, 0.0, VOCAB, BLOCK)
    scale = 1 / temperature
    count, mass, low, _ = _measure(values, -3e38, peak, scale, VOCAB, BLOCK)

    if top_k < count:
        low = _highest_reaching(values, low, peak, top_k, scale, False, VOCAB, BLOCK)
        count, mass, _, _ = _measure(values, low, peak, scale, VOCAB, BLOCK)
        mass -= (count - top_k) * tl.exp((low - peak) * scale)  # Ties survive, but weigh nothing.
    protected = peak
    if min_keep > 1:
        protected = _highest_reaching(values, low, peak, min_keep, scale, False, VOCAB, BLOCK)
    if top_p < 1:
        low = _highest_reaching(values, low, peak, top_p * mass, scale, True, VOCAB, BLOCK)
    low = tl.minimum(tl.maximum(low, peak + temperature * log_min_p), protected)
    tl.store(bounds + 2 * row, low)


@triton.jit
def _highest_reaching(
    values,
    low,
    peak,
    target,
    scale,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Finds the highest logit from `low` up whose count or mass, with all above, is `target`."""
    high = peak
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((pivot > low) & (pivot <= high), pivot, high)
        count, mass, above, below = _measure(values, pivot, peak, scale, VOCAB, BLOCK)
        reaches = (mass if BY_MASS else count) >= target
        low, high = tl.where(reaches, above, low), tl.where(reaches, high, below)
    return low


@triton.jit
def _measure(values, pivot, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the count, mass and lowest of the logits from `pivot` up, and the highest below.

    NaN is in neither part. The compiler drops whichever results go unused.
    """
    count, mass = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    above, below = tl.full([], float("inf"), tl.float32), tl.full([], -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(values + token, token < VOCAB, -float("inf"))
        kept = logit >= pivot
        count += tl.sum(kept.to(tl.float32), 0)
        mass += tl.sum(tl.where(kept, tl.exp((logit - peak) * scale), 0.0), 0)
        above = tl.minimum(above, tl.min(tl.where(kept, logit, float("inf")), 0))
        below = tl.maximum(below, tl.max(tl.where(logit < pivot, logit, -float("inf")), 0))
    return count, mass, above, below
