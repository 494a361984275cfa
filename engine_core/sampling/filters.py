"""Top-k, typical-p, top-p and min-p, in that order, each on the survivors of the one before.

Together they keep the tokens whose logits lie between two bounds, so finding the bounds takes only
a row's largest values. A GPU bisects for them instead, unless typical-p is on.
Tokens that tie with a survivor survive.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.transfers import upload, upload_indices
from engine_core.sampling import kernels
from wire_protocol.request import SamplingParams

_FIRST_WIDTH = 256
_WIDENING = 16
_NO_BOUNDS = np.array([[-math.inf, math.inf]], np.float32)
_LEAST_TEMPERATURE = 1e-6


class _FilterKind(NamedTuple):
    """Rows with equal kinds are filtered together."""

    width: int  # This many candidates are fetched first.
    top_k: bool
    typical: bool
    top_p: bool
    min_p: bool


class Filters(NamedTuple):
    kind: _FilterKind
    settings: list[float]


def draw_temperature(params: SamplingParams) -> float:
    """Returns the temperature to draw with, which is 0 for a greedy request."""
    greedy = params.top_k == 1 or params.temperature < _LEAST_TEMPERATURE
    return 0.0 if greedy else params.temperature


def survivor_bounds(logits: Tensor, filters: dict[int, Filters]) -> Tensor:
    """Returns the (lowest, highest) surviving logit of each row."""
    device, bisects = logits.device, kernels.on_gpu(logits)
    groups: dict[_FilterKind | None, dict[int, list[float]]] = defaultdict(dict)
    for row, own in filters.items():
        groups[None if bisects and not own.kind.typical else own.kind][row] = own.settings

    bounds = upload(_NO_BOUNDS.repeat(len(logits), 0), device)
    for kind, group in groups.items():
        rows = upload_indices([*group], device)
        settings = upload(np.array([*group.values()], np.float32), device)
        if kind is None:
            from engine_core.ops.cuda.thresholds import find_lowest_survivors

            find_lowest_survivors(logits, rows, settings, bounds)
        elif len(rows) == len(logits):
            return _widened_bounds(logits, settings, kind)
        else:
            bounds[rows] = _widened_bounds(logits[rows], settings, kind)
    return bounds


def filters_of(params: SamplingParams, vocab_size: int) -> Filters | None:
    """Returns None if no filter can change the draw."""
    top_k = 0 < params.top_k < vocab_size
    typical, top_p, min_p = params.typical_p < 1, params.top_p < 1, params.min_p > 0
    # Only typical-p can drop the best token, so no other filter matters to a greedy draw.
    if draw_temperature(params) == 0 and not (typical and params.temperature_last):
        return None
    if not (top_k or typical or top_p or min_p):
        return None
    needed = params.top_k if top_k else max(_FIRST_WIDTH, params.min_keep)
    width = min(1 << (needed - 1).bit_length(), vocab_size)
    settings = [
        1.0 if params.temperature_last else params.temperature,
        params.top_k if top_k else vocab_size,
        params.typical_p,
        params.top_p,
        math.log(params.min_p) if min_p else -math.inf,
        min(max(params.min_keep, 1), vocab_size),
    ]
    return Filters(_FilterKind(width, top_k, typical, top_p, min_p), settings)


def _widened_bounds(logits: Tensor, settings: Tensor, kind: _FilterKind) -> Tensor:
    bounds, too_narrow = _bounds_from_candidates(logits, settings, kind)
    vocab_size = logits.shape[1]
    if too_narrow is not None and kind.width < vocab_size and too_narrow.any():
        wider = kind._replace(width=min(kind.width * _WIDENING, vocab_size))
        rows = too_narrow.nonzero().flatten()
        bounds[rows] = _widened_bounds(logits.index_select(0, rows), settings[rows], wider)
    return bounds


def _bounds_from_candidates(
    logits: Tensor, settings: Tensor, kind: _FilterKind
) -> tuple[Tensor, Tensor | None]:
    """Returns the bounds, and the rows that need more candidates before theirs are sure."""
    temperature, top_k, typical_p, top_p, log_min_p, min_keep = settings[:, :, None].unbind(1)
    values, ids = kernels.largest(logits, kind.width)
    rank = torch.arange(kind.width, device=logits.device)
    if kind.top_k:
        values.masked_fill_(rank >= top_k, -math.inf)
    kept = values > -math.inf
    high = values[:, :1]

    needs_mass = kind.typical or kind.top_p
    if needs_mass:
        if kind.top_k:
            candidate_log_p = log_p = (values / temperature).log_softmax(1)
        else:
            log_p = (logits / temperature).log_softmax(1)
            candidate_log_p = log_p.gather(1, ids).where(kept, -math.inf)
        p = candidate_log_p.exp()
    if kind.typical:
        entropy = -(log_p.exp() * log_p).nansum(1, keepdim=True)
        kept &= _typical((candidate_log_p + entropy).abs(), p, typical_p, min_keep)
        # An unfetched token can be typical only if the last candidate is, or is still too likely.
        too_narrow = kept[:, -1] | (candidate_log_p[:, -1] + entropy[:, 0] > 0)
        p = p * kept
        p = p / p.sum(1, keepdim=True)
        high = values.masked_fill(~kept, -math.inf).amax(1, keepdim=True)
        rank = kept.cumsum(1) - 1

    protected = rank < min_keep
    if kind.top_p:
        kept &= (p.cumsum(1) - p < top_p) | protected
    low = _lowest(values, kept)
    if kind.min_p:
        floor = torch.minimum(high + temperature * log_min_p, _lowest(values, kept & protected))
        # Alone, min-p reaches past the candidates: its bound follows from the best logit.
        low = torch.maximum(low, floor) if kind.top_k or needs_mass else floor

    bounds = torch.cat([low, high], 1)
    if kind.top_k or not needs_mass:
        return bounds, None
    return bounds, too_narrow if kind.typical else kept[:, -1]


def _typical(distance: Tensor, p: Tensor, typical_p: Tensor, min_keep: Tensor) -> Tensor:
    """Selects the tokens nearest the entropy, until their mass exceeds `typical_p`."""
    distance_in_order, order = distance.sort(1)
    p = p.gather(1, order)
    rank = torch.arange(p.shape[1], device=p.device)
    taken = (p.cumsum(1) - p <= typical_p) | (rank < min_keep)
    return distance <= distance_in_order.masked_fill(~taken, 0).amax(1, keepdim=True)


def _lowest(values: Tensor, among: Tensor) -> Tensor:
    return values.where(among, math.inf).amin(1, keepdim=True)
